// Copies of a product's right operand in the order that multiply.h reads.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/operands.h"
#include "cpu/simd/shuffle.h"

namespace fused_rnn::cpu {
namespace {

// From rows that run across the depth.
template <class Operands>
void pack(char* panels, const Block& source, int64_t depth, int64_t columns, int64_t panel_columns) {
  using Real = typename Operands::Real;
  constexpr int lanes = kLanes<Real>, per_word = Operands::per_word;
  constexpr int64_t band = 8;  // words of depth at a time, so that both sides are walked in runs
  const Block b = source;
  const int64_t words = ceil_div(depth, per_word);
  Operands::visit_source(b.dtype, [&](auto storage) {
    for (int64_t first_word = 0; first_word < words; first_word += band) {
      for (int64_t column = 0; column < columns; column += panel_columns) {
        const int64_t used = lesser(panel_columns, columns - column);
        const int64_t stride = round_up(used, lanes) * sizeof(Real);
        char* to = panels + column * words * sizeof(Real) + first_word * stride;
        for (int64_t word = first_word; word < lesser(first_word + band, words); ++word, to += stride) {
          const int64_t k = word * per_word;
          const char *row = b.at(k), *next_row = k + 1 < depth ? b.at(k + 1) : nullptr;
          for_vectors<lanes>(used, [&](int64_t n, auto count) FUSED_LAMBDA {
            const auto value =
                Operands::template across_depth<decltype(storage)>(row, next_row, column + n, count);
            store<Real>(to, n, value, Full{});
          });
        }
      }
    }
  });
}

// From rows that run along the depth, one for each column.
template <class Operands>
void pack_rows(char* panels, const Block& b, int64_t depth, int64_t columns, int64_t width, int64_t gates) {
  using Real = typename Operands::Real;
  constexpr int lanes = kLanes<Real>, per_word = Operands::per_word;

  const int64_t words = ceil_div(depth, per_word), units = columns / gates;
  Operands::visit_source(b.dtype, [&](auto storage) {
    int64_t gate = 0, unit = 0;
    for (int64_t column = 0; column < columns; column += lanes) {
      const char* rows[lanes];
      for (int lane = 0; lane < lanes; ++lane) {
        rows[lane] = gate < gates ? b.at(unit, gate) : rows[0];  // spare lanes are never stored
        if (++unit == units) unit = 0, ++gate;
      }
      const int64_t panel_column = column / width * width;
      const int64_t stride = round_up(lesser(width, columns - panel_column), lanes) * sizeof(Real);
      char* to = panels + (panel_column * words + column - panel_column) * sizeof(Real);
      for_vectors<lanes * per_word>(depth, [&](int64_t k, auto count) FUSED_LAMBDA {
        Vec<Real> square[lanes];
        FUSED_UNROLL
        for (int lane = 0; lane < lanes; ++lane) {
          square[lane] = Operands::template along_depth<decltype(storage)>(rows[lane], k, count);
        }
        transpose(square);
        FUSED_UNROLL
        for (int word = 0; word < lanes; ++word, to += stride) {
          if (kSame<decltype(count), Full> || k + word * per_word < depth) write(to, square[word]);
        }
      });
    }
  });
}

}  // namespace
}  // namespace fused_rnn::cpu
