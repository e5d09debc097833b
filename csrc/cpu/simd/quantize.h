// Rounds float32 operands to the words and trailers of integer_operands.h.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/integer_operands.h"
#include "cpu/simd/shuffle.h"

namespace fused_rnn::cpu {
namespace {

// Adding this rounds to an integer, and leaves it in the lowest bits.
constexpr float kRounder = 3 << 22;

FUSED_INLINE Floats size_of_each(Floats x) { return Floats(Words(x) & 0x7fffffff); }
FUSED_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
FUSED_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

// Each leaves its result in every lane.
FUSED_INLINE Floats largest_lane(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) FUSED_LAMBDA { return larger(a, b); });
}
FUSED_INLINE Floats sum_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) FUSED_LAMBDA { return a + b; });
}

// Rows are short streams from far away, over before the hardware has noticed them.
FUSED_INLINE const char* row_to_prefetch(const Rounding& job, int64_t row) {
  return job.row(lesser(row + 2, job.count - 1));
}

// Calls visit(row, the block's floats, their balance, their count, the block's words).
template <class Operands, class Visitor>
FUSED_INLINE void for_blocks_of_rows(const Rounding& job, Visitor visit) {
  const int64_t depth = job.depth.values, block = job.depth.block;
  for (int64_t row = 0; row < job.count; ++row) {
    char* to = job.to.at(row);
    for (int64_t k = 0; k < depth; k += block, to += 4 * (block / Operands::per_word + Operands::trailer)) {
      visit(row, job.row(row) + 4 * k, reinterpret_cast<const char*>(job.balance + k),
            lesser(block, depth - k), to);
    }
  }
}

FUSED_INLINE void write_low_bytes(char* to, Words words) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtepi32_epi8(__m512i(words)));
#elif defined(__AVX2__)
  const __m256i fours = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  write(to, _mm_cvtsi128_si64(
                _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1))));
#else
  write(to, __builtin_convertvector(words, Vec<float, uint8_t>));
#endif
}

// A block's range, zero included, is spread over all 256 values. What is not finite makes its scale NaN.
inline void round_rows_to_int8(const Rounding& given) {
  const Rounding job = given;
  const auto round_block = [](int64_t, const char* from, const char* balance, int64_t size,
                              char* to) FUSED_LAMBDA {
    const auto balanced = [&](int64_t k, auto count) FUSED_LAMBDA {
      return load<float>(from, k, count) * load<float>(balance, k, count);
    };
    Floats high{}, low{};
    Words poison{};
    for_vectors<kLanes<float>>(size, [&](int64_t k, auto count) FUSED_LAMBDA {
      const Floats x = balanced(k, count);
      high = larger(high, x), low = smaller(low, x), poison |= Words(x * 0);
    });
    high = largest_lane(Floats(poison) == 0 ? high : splat(__builtin_inff())), low = largest_lane(-low);
    // The margins keep the two ends inside, whichever way they round.
    const Floats range = high + low + 1e-30f, factor = 254.99f / range;
    const Floats zero = low * factor + (Int8Operands::lowest + 0.002f) + kRounder;
    for_vectors<kLanes<float>>(size, [&](int64_t k, auto count) FUSED_LAMBDA {
      write_low_bytes(to + k, Words(balanced(k, count) * factor + zero));
    });
    to += round_up(size, 4);
    write(to, range[0] * (1 / 254.99f) + range[0] * 0);
    write(to + 4, zero[0] - kRounder);
  };
  for_blocks_of_rows<Int8Operands>(job, round_block);
}

#ifdef __AVX2__
// How a block becomes int16, in each lane. Its norm is at most 46,000, so by Cauchy-Schwarz no sum of
// products reaches 2^31. Values are divided by the largest first, or their squares could leave the range.
struct Int16Scaling {
  Floats shrink, sizes{}, squares{};

  FUSED_INLINE explicit Int16Scaling(Floats largest) : shrink(1 / larger(largest, splat(0x1p-126f))) {}
  FUSED_INLINE Floats measure(Floats x) {
    x *= shrink;
    sizes += size_of_each(x), squares += x * x;
    return x;
  }
  FUSED_INLINE Floats factor() const {
#ifdef __AVX512F__
    const Floats norm = _mm512_sqrt_ps(squares);
#else
    const Floats norm = _mm256_sqrt_ps(squares);
#endif
    return smaller(splat(32767.f), 46000 / norm);  // keeps a NaN
  }
  FUSED_INLINE Floats scale(Floats factor, float gain) const { return gain / factor / shrink; }
  FUSED_INLINE Floats spread(int64_t size) const {
    const Floats spread = sizes * sizes / (squares * float(size));
    return spread > 0 ? spread : squares * shrink == 0 && shrink > 0 ? splat(1.f) : Floats{};
  }
};

inline void round_rows_to_int16(const Rounding& given) {
  const Rounding job = given;
  const auto round_block = [&](int64_t row, const char* from, const char* balance, int64_t size,
                               char* to) FUSED_LAMBDA {
    constexpr int lanes = kLanes<float>;
    Floats values[kInt16Block / lanes], largest[2] = {};
    const char* ahead = row_to_prefetch(job, row) + (from - job.row(row));
    const int64_t pairs = ceil_div(size, 2 * lanes);
    values[2 * pairs - 1] = Floats{};
    for_vectors<lanes>(size, [&](int64_t k, auto count) FUSED_LAMBDA {
      __builtin_prefetch(ahead + 4 * k);
      const Floats x = values[uint64_t(k) / lanes] =
          load<float>(from, k, count) * load<float>(balance, k, count);
      const Floats other = largest[1];  // two chains
      largest[1] = larger(largest[0], size_of_each(x)), largest[0] = other;
    });
    Int16Scaling scaling(largest_lane(larger(largest[0], largest[1]))), odd = scaling;
    for (Floats* pair = values; pair < values + 2 * pairs; pair += 2)
      pair[0] = scaling.measure(pair[0]), pair[1] = odd.measure(pair[1]);
    scaling.sizes = sum_of_lanes(scaling.sizes + odd.sizes);
    scaling.squares = sum_of_lanes(scaling.squares + odd.squares);
    const Floats factor = scaling.factor();
    for (int64_t i = 0; i < pairs; ++i) {
      using Shorts = VectorOf<int16_t, 2 * lanes>::type;
      write(to + i * kVectorBytes, even_lanes(Shorts(values[2 * i] * factor + kRounder),
                                              Shorts(values[2 * i + 1] * factor + kRounder)));
    }
    write(to + 2 * round_up(size, 2), scaling.scale(factor, job.gain)[0]);
    const float spread = scaling.spread(size)[0];
    if (job.spreads)
      job.spreads[row] = from == job.row(row) || spread < job.spreads[row] ? spread : job.spreads[row];
  };
  for_blocks_of_rows<Int16Operands>(job, round_block);
}

// Writes panels as `pack` does.
inline void round_columns_to_int16(const Rounding& given, int64_t panel_columns) {
  constexpr int lanes = kLanes<float>;
  const Rounding job = given;
  const int64_t depth = job.depth.values, words = job.depth.words();
  Floats values[kInt16Block];
  for (int64_t column = 0; column < job.count; column += lanes) {
    const int64_t panel_column = column / panel_columns * panel_columns;
    const int64_t stride = 4 * round_up(lesser(panel_columns, job.count - panel_column), lanes);
    const int count = lesser(lanes, job.count - column);
    char* to = job.to.data + 4 * (panel_column * words + column - panel_column);
    Floats least_spread = splat(1.f);
    for (int64_t first = 0; first < depth; first += job.depth.block) {
      const int64_t size = lesser(job.depth.block, depth - first);
      Floats largest[2] = {};
      values[(size - 1) | 1] = Floats{};
      const char* from = job.from.at(first) + 4 * column;
      for (int64_t k = 0; k < size; ++k, from += job.from.row_stride) {
        __builtin_prefetch(from + 128, 0, 2);
        const Floats x = values[k] = load<float>(from, 0, count) * job.balance[first + k], other = largest[1];
        largest[1] = larger(largest[0], size_of_each(x)), largest[0] = other;
      }
      Int16Scaling scaling(larger(largest[0], largest[1])), odd = scaling;
      for (Floats* pair = values; pair < values + size; pair += 2)
        pair[0] = scaling.measure(pair[0]), pair[1] = odd.measure(pair[1]);
      scaling.sizes += odd.sizes, scaling.squares += odd.squares;
      const Floats factor = scaling.factor();
      for (const Floats* pair = values; pair < values + size; pair += 2, to += stride)
        write(to, (Words(pair[0] * factor + kRounder) & 0xffff) | Words(pair[1] * factor + kRounder) << 16);
      write(to, scaling.scale(factor, job.gain)), to += stride;
      least_spread = smaller(least_spread, scaling.spread(size));
    }
    if (job.spreads) store<float>(reinterpret_cast<char*>(job.spreads), column, least_spread, count);
  }
}

// combine(total, x) over a row's vectors, in four chains.
template <class Combine>
FUSED_INLINE void fold_row(Floats (&totals)[4], const char* row, int64_t columns, Combine combine) {
  constexpr int lanes = kLanes<float>;
  int64_t first = 0;
  for (; first + 4 * lanes <= columns; first += 4 * lanes) {
    FUSED_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] = combine(totals[i], load<float>(row, first + i * lanes, Full{}));
  }
  for_vectors<lanes>(columns - first, [&](int64_t n, auto count) FUSED_LAMBDA {
    totals[0] = combine(totals[0], load<float>(row, first + n, count));
  });
}

inline void norms_of_rows(float* norms, const Block& given, int64_t rows, int64_t columns) {
  const Block from = given;
  for (int64_t row = 0; row < rows; ++row) {
    Floats sizes[4] = {}, squares[4] = {};
    fold_row(sizes, from.at(row), columns,
             [](Floats sum, Floats x) FUSED_LAMBDA { return sum + size_of_each(x); });
    const Floats size = sum_of_lanes(sizes[0] + sizes[1] + (sizes[2] + sizes[3])) + 0x1p-126f,
                 shrink = 1 / size;
    fold_row(squares, from.at(row), columns,
             [&](Floats sum, Floats x) FUSED_LAMBDA { return sum + (x * shrink) * (x * shrink); });
    norms[row] =
        size[0] * __builtin_sqrtf(sum_of_lanes(squares[0] + squares[1] + (squares[2] + squares[3]))[0]);
  }
}

inline void add_sizes_of_columns(float* sums, const Block& given, int64_t rows, int64_t columns) {
  const Block from = given;
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors<kLanes<float>>(columns, [&](int64_t n, auto count) FUSED_LAMBDA {
      add_to<float>(reinterpret_cast<char*>(sums), n, size_of_each(load<float>(from.at(row), n, count)));
    });
  }
}
#endif

}  // namespace
}  // namespace fused_rnn::cpu
