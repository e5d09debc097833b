#include "cpu/products/packed_matrix.h"

#include <cstring>
#include <numeric>

namespace fused_rnn::cpu {
namespace {

// Calls visit(first value, their count, first byte, the trailer's first byte) for each block of a column.
template <class Visitor>
void for_int8_blocks(const ScaledDepth& depth, Visitor visit) {
  for (int64_t k = 0, byte = 0; k < depth.values; k += depth.block, byte += depth.block + 4 * depth.trailer) {
    const int64_t size = std::min(depth.block, depth.values - k);
    visit(k, size, byte, byte + round_up(size, 4));
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const InstructionSet& set, Shape shape, DType dtype, Precision precision)
    : shape_(shape),
      precision_(precision),
      reals_(*set.kernels(dtype).matrix),
      integers_(set.integers(precision)) {}

PackedMatrix::PackedMatrix(const InstructionSet& set, Shape shape, const void* values, DType dtype,
                           Precision precision)
    : PackedMatrix(set, shape, dtype, precision) {
  const int64_t row_bytes = shape.depth * size_of(dtype);
  const Block source{static_cast<char*>(const_cast<void*>(values)), row_bytes, shape.units * row_bytes,
                     dtype};
  real_store_ = allocate({nullptr, 0, shape.depth, 0, reals_.lanes, size_of(dtype)});
  pack_each_row(real_store_,
                [&](int64_t row, char* words) { std::memcpy(words, source.at(row), row_bytes); });
  if (!integers_) return;

  allocate_integers();
  Arena arena;
  const Int16Packer packer(arena, *integers_, reals_, shape.depth,
                           shape.gates * round_up(shape.units, kSliceUnits));
  packer.balance_rows(balance_, source, shape.gates, shape.units);
  const auto pack = [&](const Part& part) {
    return packer.pack_rows(part.grid, source.from_row(part.units.begin), part.units.size, part.gate_columns);
  };
  if (!std::ranges::all_of(integer_store_.parts, pack)) integers_ = nullptr, integer_store_ = {};
}

PackedMatrix::PackedMatrix(const InstructionSet& set, Shape shape, const int8_t* values,
                           const float* row_scales, const float* column_scales)
    : PackedMatrix(set, shape, DType::float32, Precision::int8) {
  allocate_integers();
  std::copy_n(column_scales, shape.depth, factors_.begin());
  pack_each_row(integer_store_, [&](int64_t row, char* words) {
    for_int8_blocks(integers_->scaled(shape.depth), [&](int64_t k, int64_t size, int64_t byte, int64_t end) {
      const int8_t* block = values + row * shape.depth + k;
      const float trailer[] = {row_scales[row], float(std::accumulate(block, block + size, 0))};
      std::memcpy(words + byte, block, size);
      std::memcpy(words + end, trailer, sizeof trailer);
    });
  });
}

// `like` has the words of a column.
PackedMatrix::Store PackedMatrix::allocate(PanelGrid like) const {
  Store store;
  int64_t bytes = 0;
  const int64_t slices = std::clamp<int64_t>(shape_.slices, 1, Pieces::kMostParts);
  for (int64_t slice = 0; slice < slices; ++slice) {
    const Range units = split(shape_.units, slices, slice, kSliceUnits);
    if (units.size == 0) continue;
    // For any plan, each gate had better start a vector, if that costs a twelfth more at most. Six rows by
    // four vectors serve a single row and a tall tile alike.
    const int64_t padded = round_up(units.size, kSliceUnits);
    const int64_t gate_columns = shape_.slices == 0 && 12 * padded <= 13 * units.size ? padded : units.size;
    like.columns = (shape_.gates - 1) * gate_columns + units.size;
    like.vectors = panel_vectors(reals_, like.columns, shape_.rows > 0 ? shape_.rows : 6);
    store.parts.push_back({units, gate_columns, like});
    bytes += like.bytes();
  }
  // A gate that starts within a vector may be read up to a vector past the end.
  bytes += shape_.units % like.lanes ? like.lanes * like.word_bytes : 0;
  store.pages = precision_ == Precision::int8 ? tight_pages(bytes) : tight_or_shared_pages(bytes);
  for (char* data = store.pages.data.get(); Part& part : store.parts)
    part.grid.data = data, data += part.grid.bytes();
  return store;
}

void PackedMatrix::allocate_integers() {
  integer_store_ = allocate(PanelGrid::of_integers(integers_->scaled(shape_.depth), 0, 0, reals_.lanes));
  factors_.resize(round_up(shape_.depth, reals_.lanes));
  balance_.factors = factors_.data();
}

// fill(row, words) writes one of the matrix's rows over zeros.
template <class Fill>
void PackedMatrix::pack_each_row(const Store& store, Fill fill) const {
  for (const Part& part : store.parts) {
    const int64_t row_bytes = part.grid.words * part.grid.word_bytes;
    std::vector<char> memory(part.grid.width() * row_bytes);
    const Block rows{memory.data(), row_bytes, 0, dtype()};
    part.grid.pack(reals_, [&](int64_t first, int64_t count) {
      std::ranges::fill(memory, 0);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t gate = (first + i) / part.gate_columns, unit = (first + i) % part.gate_columns;
        if (unit < part.units.size) fill(gate * shape_.units + part.units.begin + unit, rows.at(i));
      }
      return rows;
    });
  }
}

template <class Visitor>
void PackedMatrix::unpack_each_row(const Store& store, Visitor visit) const {
  for (const auto& [units, gate_columns, grid] : store.parts) {
    std::vector<uint32_t> words(grid.words * grid.word_bytes / 4);
    for (int64_t i = 0; i < shape_.gates * units.size; ++i) {
      const int64_t gate = i / units.size, unit = i % units.size;
      const Block column = grid.column(gate * gate_columns + unit);
      uint32_t* to = words.data();
      for (int64_t word = 0; word < grid.words; ++word) {
        for (int64_t byte = 0; byte < grid.word_bytes; byte += 4)
          std::memcpy(to++, column.at(word) + byte, 4);
      }
      visit(gate * shape_.units + units.begin + unit, reinterpret_cast<const char*>(words.data()));
    }
  }
}

void PackedMatrix::unpack(void* values) const {
  const int64_t row_bytes = shape_.depth * size_of(dtype());
  unpack_each_row(real_store_, [&](int64_t row, const char* words) {
    std::memcpy(static_cast<char*>(values) + row * row_bytes, words, row_bytes);
  });
}

void PackedMatrix::unpack(int8_t* values, float* row_scales, float* column_scales) const {
  std::copy_n(factors_.begin(), shape_.depth, column_scales);
  unpack_each_row(integer_store_, [&](int64_t row, const char* words) {
    for_int8_blocks(integers_->scaled(shape_.depth), [&](int64_t k, int64_t size, int64_t byte, int64_t end) {
      std::memcpy(values + row * shape_.depth + k, words + byte, size);
      std::memcpy(row_scales + row, words + end, sizeof(float));
    });
  });
}

void PackedMatrix::cut(const Store& store, const GateRange& range, Pieces& pieces) const {
  pieces.clear();
  for (const auto& [units, gate_columns, grid] : store.parts) {
    const int64_t begin = std::max(range.first_unit, units.begin);
    const int64_t count = std::min(range.first_unit + range.units, units.begin + units.size) - begin;
    const int64_t first = range.first_gate * gate_columns + begin - units.begin;
    if (count == range.units && count == gate_columns)
      return pieces.append(grid, first, range.gates * count, 0);
    for (int64_t gate = 0; count > 0 && gate < range.gates; ++gate)
      pieces.append(grid, first + gate * gate_columns, count, gate * range.units + begin - range.first_unit);
  }
}

}  // namespace fused_rnn::cpu
