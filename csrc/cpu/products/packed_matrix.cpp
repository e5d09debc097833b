#include "cpu/products/packed_matrix.h"

#include <cstring>
#include <numeric>

namespace fused_rnn::cpu {
namespace {

// Threads' shares of the units are quicker to read if each gate starts a vector. That may cost a twelfth
// more.
int64_t gate_columns_of(const PackedMatrix::Shape& shape) {
  const int64_t padded = round_up(shape.units, 16);
  return 12 * padded <= 13 * shape.units ? padded : shape.units;
}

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
    : set_(set),
      shape_(shape),
      precision_(precision),
      reals_(*set.kernels(dtype).matrix),
      integers_(set.integers(precision)),
      gate_columns_(gate_columns_of(shape)) {}

PackedMatrix::PackedMatrix(const InstructionSet& set, Shape shape, const void* values, DType dtype,
                           Precision precision)
    : PackedMatrix(set, shape, dtype, precision) {
  const int64_t row_bytes = shape.depth * size_of(dtype);
  const Block source{static_cast<char*>(const_cast<void*>(values)), row_bytes, shape.units * row_bytes,
                     dtype};
  real_grid_ = {nullptr, columns(), shape.depth, panel_vectors(), reals_.lanes, size_of(dtype)};
  real_pages_ = allocate(real_grid_);
  pack_each_row(real_grid_, [&](int64_t row, char* words) { std::memcpy(words, source.at(row), row_bytes); });
  if (!integers_) return;

  allocate_integers();
  Arena arena;
  const Int16Packer packer(arena, *integers_, reals_, shape.depth, columns());
  if (!packer.pack_rows(integer_grid_, balance_, source, shape.units, gate_columns_))
    integers_ = nullptr, integer_pages_ = {};
}

PackedMatrix::PackedMatrix(const InstructionSet& set, Shape shape, const int8_t* values,
                           const float* row_scales, const float* column_scales)
    : PackedMatrix(set, shape, DType::float32, Precision::int8) {
  allocate_integers();
  std::copy_n(column_scales, shape.depth, factors_.begin());
  pack_each_row(integer_grid_, [&](int64_t row, char* words) {
    for_int8_blocks(integers_->scaled(shape.depth), [&](int64_t k, int64_t size, int64_t byte, int64_t end) {
      const int8_t* block = values + row * shape.depth + k;
      const float trailer[] = {row_scales[row], float(std::accumulate(block, block + size, 0))};
      std::memcpy(words + byte, block, size);
      std::memcpy(words + end, trailer, sizeof trailer);
    });
  });
}

// One width serves a single row and a tall tile alike. The panels of a small matrix are all about as wide.
int64_t PackedMatrix::panel_vectors() const {
  const int64_t vectors = ceil_div(columns(), reals_.lanes);
  return ceil_div(vectors, ceil_div(vectors, reals_.widest_tile(6)));
}

// A gate that starts within a vector may be read up to a vector past the end.
TightPages PackedMatrix::allocate(PanelGrid& grid) const {
  TightPages pages(grid.bytes() + (gate_columns_ % grid.lanes ? grid.lanes * grid.word_bytes : 0));
  grid.data = pages.data();
  return pages;
}

void PackedMatrix::allocate_integers() {
  integer_grid_ =
      PanelGrid::of_integers(integers_->scaled(shape_.depth), columns(), panel_vectors(), reals_.lanes);
  integer_pages_ = allocate(integer_grid_);
  factors_.resize(round_up(shape_.depth, reals_.lanes));
  balance_.factors = factors_.data();
}

// fill(row, words) writes one of the matrix's rows over zeros.
template <class Fill>
void PackedMatrix::pack_each_row(const PanelGrid& grid, Fill fill) const {
  const int64_t row_bytes = grid.words * grid.word_bytes;
  std::vector<char> memory(grid.width() * row_bytes);
  const Block rows{memory.data(), row_bytes, 0, dtype()};
  grid.pack(reals_, [&](int64_t first, int64_t count) {
    std::ranges::fill(memory, 0);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t gate = (first + i) / gate_columns_, unit = (first + i) % gate_columns_;
      if (unit < shape_.units) fill(gate * shape_.units + unit, rows.at(i));
    }
    return rows;
  });
}

template <class Visitor>
void PackedMatrix::unpack_each_row(const PanelGrid& grid, Visitor visit) const {
  std::vector<uint32_t> words(grid.words * grid.word_bytes / 4);
  for (int64_t row = 0; row < shape_.gates * shape_.units; ++row) {
    const Block column = grid.column(row / shape_.units * gate_columns_ + row % shape_.units);
    uint32_t* to = words.data();
    for (int64_t word = 0; word < grid.words; ++word) {
      for (int64_t byte = 0; byte < grid.word_bytes; byte += 4) std::memcpy(to++, column.at(word) + byte, 4);
    }
    visit(row, reinterpret_cast<const char*>(words.data()));
  }
}

void PackedMatrix::unpack(void* values) const {
  const int64_t row_bytes = shape_.depth * size_of(dtype());
  unpack_each_row(real_grid_, [&](int64_t row, const char* words) {
    std::memcpy(static_cast<char*>(values) + row * row_bytes, words, row_bytes);
  });
}

void PackedMatrix::unpack(int8_t* values, float* row_scales, float* column_scales) const {
  std::copy_n(factors_.begin(), shape_.depth, column_scales);
  unpack_each_row(integer_grid_, [&](int64_t row, const char* words) {
    for_int8_blocks(integers_->scaled(shape_.depth), [&](int64_t k, int64_t size, int64_t byte, int64_t end) {
      std::memcpy(values + row * shape_.depth + k, words + byte, size);
      std::memcpy(row_scales + row, words + end, sizeof(float));
    });
  });
}

void PackedMatrix::cut(const PanelGrid& grid, const GateRange& range, Pieces& pieces) const {
  const int64_t first = range.first_gate * gate_columns_ + range.first_unit;
  pieces.clear();
  if (range.units == gate_columns_) return pieces.append(grid, first, range.gates * range.units);
  for (int64_t gate = 0; gate < range.gates; ++gate)
    pieces.append(grid, first + gate * gate_columns_, range.units);
}

}  // namespace fused_rnn::cpu
