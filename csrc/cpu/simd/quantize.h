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

template <int Count>
FUSED_INLINE Floats largest_of_each(const Floats* values) {
  return combine_each<Count>(values, [](Floats a, Floats b) FUSED_LAMBDA { return larger(a, b); });
}

// One block of depth in a few rows. A row alone would wait on its sum across lanes, and on the division.
template <int Rows>
struct RowBlock {
  const char *from[Rows], *balance;
  char* to[Rows];
  int64_t row, first, size;

  template <class Count>
  FUSED_INLINE Floats balanced(int r, int64_t k, Count count) const {
    return load<float>(from[r], k, count) * load<float>(balance, k, count);
  }
  // Calls visit(r, k, the balanced vector at k) for all of them.
  template <class Visitor>
  FUSED_INLINE void for_each(Visitor visit) const {
    for_vectors<kLanes<float>>(size, [&](int64_t k, auto count) FUSED_LAMBDA {
      FUSED_UNROLL
      for (int r = 0; r < Rows; ++r) visit(r, k, balanced(r, k, count));
    });
  }
};

template <class Operands, int Rows = 4, class Visitor>
FUSED_INLINE void for_row_blocks(const Rounding& job, Visitor visit, int64_t row = 0) {
  const int64_t depth = job.depth.values, length = job.depth.block;
  for (; row + Rows <= job.count; row += Rows) {
    for (int64_t k = 0, word = 0; k < depth;
         k += length, word += length / Operands::per_word + Operands::trailer) {
      RowBlock<Rows> block;
      block.balance = reinterpret_cast<const char*>(job.balance + k);
      block.row = row, block.first = k, block.size = lesser(length, depth - k);
      FUSED_UNROLL
      for (int r = 0; r < Rows; ++r)
        block.from[r] = job.row(row + r) + 4 * k, block.to[r] = job.to.at(row + r) + 4 * word;
      visit(block);
    }
  }
  if constexpr (Rows > 1) for_row_blocks<Operands, 1>(job, visit, row);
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
  for_row_blocks<Int8Operands>(job, []<int Rows>(const RowBlock<Rows>& block) FUSED_LAMBDA {
    Floats highs[Rows] = {}, lows[Rows] = {};
    Words poison[Rows] = {};
    block.for_each([&](int r, int64_t, Floats x) FUSED_LAMBDA {
      highs[r] = larger(highs[r], x), lows[r] = smaller(lows[r], x), poison[r] |= Words(x * 0);
    });
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r)
      highs[r] = Floats(poison[r]) == 0 ? highs[r] : splat(__builtin_inff()), lows[r] = -lows[r];
    // The margins keep the two ends inside, whichever way they round.
    const Floats low = largest_of_each<Rows>(lows), range = largest_of_each<Rows>(highs) + low + 1e-30f;
    const Floats factor = 254.99f / range, scale = range * (1 / 254.99f) + range * 0;
    const Floats zero = low * factor + (Int8Operands::lowest + 0.002f) + kRounder;
    block.for_each([&](int r, int64_t k, Floats x)
                       FUSED_LAMBDA { write_low_bytes(block.to[r] + k, Words(x * factor[r] + zero[r])); });
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r) {
      char* trailer = block.to[r] + round_up(block.size, 4);
      write(trailer, scale[r]), write(trailer + 4, zero[r] - kRounder);
    }
  });
}

#ifdef __AVX2__
// How a block becomes int16, in each lane. Its norm is at most 46,000, so by Cauchy-Schwarz no sum of
// products reaches 2^31.
struct Int16Scaling {
  Floats largest{}, sizes{}, squares{};

  FUSED_INLINE void measure(Floats x) {
    largest = larger(largest, size_of_each(x)), sizes += size_of_each(x), squares += x * x;
  }
  // Whether the squares may have left the range. The values must then be measured again, times `shrink`.
  FUSED_INLINE bool is_extreme() const {
    const auto extreme = largest > 1e15f || (largest < 1e-15f && largest > 0);
#ifdef __AVX512F__
    return _mm512_test_epi32_mask(__m512i(extreme), __m512i(extreme));
#else
    return _mm256_movemask_ps(__m256(extreme));
#endif
  }
  // A power of two, so that a lane's result does not depend on whether another is extreme.
  FUSED_INLINE Floats shrink() const {
    return Floats((254 << 23) - (Words(smaller(largest, splat(0x1p126f))) & 0x7f800000));
  }

  // NaN unless every value is finite. It is cut to 6 bits, or a vector that only grows from step to step
  // would be rounded the same way each time, and the errors would add up.
  FUSED_INLINE Floats factor() const {
#ifdef __AVX512F__
    const Floats norm = _mm512_sqrt_ps(squares);
#else
    const Floats norm = _mm256_sqrt_ps(squares);
#endif
    const Floats most = 32767 / larger(splat(1e-16f), larger(largest, norm * (32767 / 46000.f)));
    return Floats(Words(most) & 0xfffc0000) + squares * 0;
  }
  FUSED_INLINE Floats spread(int64_t size) const {
    const Floats spread = sizes * sizes / (squares * float(size));
    return spread > 0 ? spread : squares == 0 ? splat(1.f) : Floats{};
  }
};

template <int Rows, bool Shrinks>
FUSED_INLINE Int16Scaling measure_rows(const RowBlock<Rows>& block, Floats shrink) {
  Int16Scaling each[Rows];
  block.for_each([&](int r, int64_t, Floats x)
                     FUSED_LAMBDA { each[r].measure(Shrinks ? x * shrink[r] : x); });
  Floats largest[Rows], sizes[Rows], squares[Rows];
  FUSED_UNROLL
  for (int r = 0; r < Rows; ++r)
    largest[r] = each[r].largest, sizes[r] = each[r].sizes, squares[r] = each[r].squares;
  return {largest_of_each<Rows>(largest), sum_each<Rows>(sizes), sum_each<Rows>(squares)};
}

template <int Rows, bool Shrinks = false>
FUSED_INLINE void round_block_to_int16(const Rounding& job, const RowBlock<Rows>& block, Floats shrink) {
  constexpr int lanes = kLanes<float>;
  const Int16Scaling scaling = measure_rows<Rows, Shrinks>(block, shrink);
  if constexpr (!Shrinks) {
    if (scaling.is_extreme()) return round_block_to_int16<Rows, true>(job, block, scaling.shrink());
  }
  const Floats factor = scaling.factor();
  const char* ahead[Rows];  // rows are short streams, over before the hardware has noticed them
  FUSED_UNROLL
  for (int r = 0; r < Rows; ++r)
    ahead[r] = job.row(lesser(block.row + Rows + r, job.count - 1)) + 4 * block.first;
  const auto round_pair = [&](int64_t k, auto count, auto next_count) FUSED_LAMBDA {
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto rounded = [&](Floats x) FUSED_LAMBDA {
        return Shorts((Shrinks ? x * shrink[r] : x) * factor[r] + kRounder);
      };
      write(block.to[r] + 2 * k, even_lanes(rounded(block.balanced(r, k, count)),
                                            rounded(block.balanced(r, k + lanes, next_count))));
      for (int byte = 0; byte < 2 * kVectorBytes; byte += 64) __builtin_prefetch(ahead[r] + 4 * k + byte);
    }
  };
  int64_t k = 0;
  for (; k + 2 * lanes <= block.size; k += 2 * lanes) round_pair(k, Full{}, Full{});
  if (const int left = block.size - k) round_pair(k, int(lesser(left, lanes)), int(greater(left - lanes, 0)));

  const Floats scale = Shrinks ? job.gain / factor / shrink : job.gain / factor;
  const Floats limit = Shrinks ? job.largest_norm * shrink : splat(job.largest_norm);
  const Floats spread = scaling.squares > limit * limit ? Floats{} : scaling.spread(block.size);
  FUSED_UNROLL
  for (int r = 0; r < Rows; ++r) {
    write(block.to[r] + 2 * round_up(block.size, 2), scale[r]);
    float& least = job.spreads[block.row + r];
    least = block.first == 0 || spread[r] < least ? spread[r] : least;
  }
}

inline void round_rows_to_int16(const Rounding& given) {
  const Rounding job = given;
  for_row_blocks<Int16Operands>(
      job, [&](const auto& block) FUSED_LAMBDA { round_block_to_int16(job, block, Floats{}); });
}

// Writes panels as `pack` does.
inline void round_columns_to_int16(const Rounding& given, int64_t panel_columns) {
  constexpr int lanes = kLanes<float>;
  const Rounding job = given;
  const int64_t depth = job.depth.values, words = job.depth.words();
  Floats values[kInt16Block];
  // Fills `values` with value(k), up to a whole pair.
  const auto measure = [&](int64_t size, auto value) FUSED_LAMBDA {
    Int16Scaling even, odd;
    int64_t k = 0;
    for (; k + 1 < size; k += 2)
      even.measure(values[k] = value(k)), odd.measure(values[k + 1] = value(k + 1));
    if (k < size) even.measure(values[k] = value(k)), values[k + 1] = Floats{};
    return Int16Scaling{larger(even.largest, odd.largest), even.sizes + odd.sizes,
                        even.squares + odd.squares};
  };
  for (int64_t column = 0; column < job.count; column += lanes) {
    const int64_t panel_column = column / panel_columns * panel_columns;
    const int64_t stride = 4 * round_up(lesser(panel_columns, job.count - panel_column), lanes);
    const int count = lesser(lanes, job.count - column);
    char* to = job.to.data + 4 * (panel_column * words + column - panel_column);
    Floats least_spread = splat(1.f);
    for (int64_t first = 0; first < depth; first += job.depth.block) {
      const int64_t size = lesser(job.depth.block, depth - first);
      Int16Scaling scaling = measure(size, [&](int64_t k) FUSED_LAMBDA {
        const char* from = job.from.at(first + k) + 4 * column;
        __builtin_prefetch(from + 128, 0, 2);
        return load<float>(from, 0, count) * job.balance[first + k];
      });
      Floats shrink = splat(1.f);
      if (scaling.is_extreme()) {
        shrink = scaling.shrink();
        scaling = measure(size, [&](int64_t k) FUSED_LAMBDA { return values[k] * shrink; });
      }
      const Floats factor = scaling.factor();
      for (const Floats* pair = values; pair < values + size; pair += 2, to += stride)
        write(to, (Words(pair[0] * factor + kRounder) & 0xffff) | Words(pair[1] * factor + kRounder) << 16);
      write(to, job.gain / factor / shrink), to += stride;
      least_spread = smaller(least_spread, scaling.spread(size));
    }
    if (job.spreads) store<float>(reinterpret_cast<char*>(job.spreads), column, least_spread, count);
  }
}

FUSED_INLINE Floats sum_of_lanes(Floats x) { return sum_each<1>(&x); }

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
  constexpr int together = 4;
  const Block from = given;
  for (int64_t row = 0; row < rows; row += together) {
    for_vectors<kLanes<float>>(columns, [&](int64_t n, auto count) FUSED_LAMBDA {
      Floats sum{};
      FUSED_UNROLL
      for (int r = 0; r < together; ++r) {
        if (row + r < rows) sum += size_of_each(load<float>(from.at(row + r), n, count));
        __builtin_prefetch(from.at(row + r + together) + 4 * n);
      }
      add_to<float>(reinterpret_cast<char*>(sums), n, sum);
    });
  }
}
#endif

}  // namespace
}  // namespace fused_rnn::cpu
