// The product with weights as they lie: dot products along the depth, with no packing to pay for.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/operands.h"
#include "cpu/simd/shuffle.h"

namespace fused_rnn::cpu {
namespace {

constexpr int kDotRows = kRegisters == 32 ? 6 : kRegisters == 16 ? 3 : 2;

// Rows of a times `count` <= Columns rows of b, into c from `column` on.
template <class Operands, class Storage, int Rows, int Columns>
FUSED_INLINE void dot_tile(const Product& product, int64_t row, int64_t column, const char* b,
                           int64_t b_stride, int count) {
  using Real = typename Operands::Real;
  using V = Vec<Real>;
  constexpr int lanes = kLanes<Real>;
  const char *left_rows[Rows], *right_rows[Columns];
  FUSED_UNROLL
  for (int r = 0; r < Rows; ++r) left_rows[r] = product.a_row(row + r);
  FUSED_UNROLL
  for (int n = 0; n < Columns; ++n) right_rows[n] = b + lesser(n, count - 1) * b_stride;

  // The rows of b are short streams, over before the hardware has noticed them. Later rows of a find
  // them in the cache.
  const int64_t ahead = (product.backwards ? -Columns : Columns) * b_stride;
  V sums[Rows][Columns] = {};
  for_vectors<lanes * Operands::per_word>(product.depth, [&](int64_t k, auto part) FUSED_LAMBDA {
    V left[Rows];
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r) {
      left[r] =
          in_register(Operands::template along_depth<typename Operands::Operand>(left_rows[r], k, part));
    }
    FUSED_UNROLL
    for (int n = 0; n < Columns; ++n) {
      constexpr int bytes = lanes * Operands::per_word * sizeof(Storage);
      FUSED_UNROLL
      for (int byte = 0; byte < bytes; byte += 64) {
        if (row == 0) __builtin_prefetch(right_rows[n] + ahead + k * sizeof(Storage) + byte);
      }
      V right = Operands::template along_depth<Storage>(right_rows[n], k, part);
      if constexpr (Rows > 1) right = in_register(right);
      FUSED_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][n] = Operands::multiply_add(sums[r][n], left[r], right);
    }
  });

  Real totals[round_up(Rows * Columns, lanes) + lanes] = {};
  constexpr int batch = lesser(Rows * Columns, lanes);
  FUSED_UNROLL
  for (int first = 0; first < Rows * Columns; first += lanes) {
    V some[batch];
    FUSED_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int entry = lesser(first + i, Rows * Columns - 1);
      some[i] = sums[entry / Columns][entry % Columns];
    }
    write(reinterpret_cast<char*>(totals + first), sum_each<batch>(some));
  }
  if (count == Columns) {
    constexpr int run = lesser(Columns, lanes);
    using Run = typename VectorOf<Real, run>::type;
    FUSED_UNROLL
    for (int n = 0; n < Columns; n += run) {
      const int64_t offset = (column + n) * sizeof(Real);
      const Run bias = product.bias ? read<Run>(product.bias + offset) : Run{};
      FUSED_UNROLL
      for (int r = 0; r < Rows; ++r) {
        char* c = product.c.at(row + r) + offset;
        write(c, read<Run>(reinterpret_cast<char*>(totals + r * Columns + n)) +
                     (product.accumulate ? read<Run>(c) : bias));
      }
    }
    return;
  }
  for (int n = 0; n < count; ++n) {
    const int64_t offset = (column + n) * sizeof(Real);
    const Real bias = product.bias ? read<Real>(product.bias + offset) : 0;
    for (int r = 0; r < Rows; ++r) {
      char* c = product.c.at(row + r) + offset;
      write(c, totals[r * Columns + n] + (product.accumulate ? read<Real>(c) : bias));
    }
  }
}

template <class Operands, class Storage, int Rows = kDotRows>
FUSED_INLINE void dot_rows(int64_t height, const Product& product, int64_t row, int64_t column, const char* b,
                           int64_t b_stride, int count) {
  if (height == Rows) return dot_tile<Operands, Storage, Rows, 4>(product, row, column, b, b_stride, count);
  if constexpr (Rows > 1)
    dot_rows<Operands, Storage, Rows - 1>(height, product, row, column, b, b_stride, count);
}

template <class Operands, class Storage, int Columns>
void dot_columns(const Product& given, const Block& b, int64_t gates) {
  const Product product = given;
  const int64_t units = product.columns / gates, groups = ceil_div(units, Columns);
  const int64_t row_tiles = ceil_div(product.rows, kDotRows);
  const int64_t low_height = product.rows / row_tiles, tall_tiles = product.rows % row_tiles;
  // Row tiles [tile, tile_end) times one gate's column groups [group, group_end).
  const auto dot_block = [&](int64_t gate, int64_t group, int64_t group_end, int64_t tile,
                             int64_t tile_end) FUSED_LAMBDA {
    for (; group < group_end; ++group) {
      const int64_t unit = (product.backwards ? groups - 1 - group : group) * Columns,
                    column = gate * units + unit;
      const int count = lesser(Columns, units - unit);
      if constexpr (Columns > 4) {
        dot_tile<Operands, Storage, 1, Columns>(product, 0, column, b.at(unit, gate), b.row_stride, count);
      } else {
        for (int64_t i = tile; i < tile_end; ++i) {
          const int64_t height = low_height + (i < tall_tiles), row = i * low_height + lesser(i, tall_tiles);
          dot_rows<Operands, Storage>(height, product, row, column, b.at(unit, gate), b.row_stride, count);
        }
      }
    }
  };

  // Rows of a that fit the first cache meet rows of b that fit the second.
  const int64_t row_bytes = product.depth * sizeof(typename Operands::Operand);
  const int64_t tiles_at_once = greater(1, (24 << 10) / (kDotRows * row_bytes));
  const int64_t groups_at_once =
      tiles_at_once >= row_tiles ? groups : greater(1, (128 << 10) / (Columns * row_bytes));
  for (int64_t g = 0; g < gates; ++g) {
    for (int64_t group = 0; group < groups; group += groups_at_once) {
      for (int64_t tile = 0; tile < row_tiles; tile += tiles_at_once) {
        dot_block(product.backwards ? gates - 1 - g : g, group, lesser(group + groups_at_once, groups), tile,
                  lesser(tile + tiles_at_once, row_tiles));
      }
    }
  }
}

template <class Operands>
void multiply_by_rows(const Product& product, const Block& b, int64_t gates) {
  if (product.rows == 0) return;
  Operands::visit_source(b.dtype, [&](auto storage) {
    // One row has registers for more columns, and needs their sums to hide the latency.
    if (product.rows == 1) return dot_columns<Operands, decltype(storage), 8>(product, b, gates);
    dot_columns<Operands, decltype(storage), 4>(product, b, gates);
  });
}

}  // namespace
}  // namespace fused_rnn::cpu
