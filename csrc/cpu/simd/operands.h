// The arithmetic of the matrix kernels. A lane holds one word of depth: a real, or two bfloat16 values.
// integer_operands.h has the others. For the tile, each kind of operand gives
//
//   Word, per_word   the type of a word and of a lane's sum, and the values in a word
//   multiply_add     which needs `temporaries` registers
//   finish           a sum as reals, given the `trailer` words that follow each operand's block of depth
//   transposes       whether a's rows may run along the depth
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

constexpr int kPanelVectors = 3;
// What fits beside a row of the panel and one broadcast, up to the rows that address registers allow.
constexpr int kTileRows = lesser(kMostTileRows, (kRegisters - kPanelVectors - 1) / kPanelVectors);

// Fewer rows leave registers for more columns, and need their sums to hide the latency.
constexpr int widest_tile(int64_t rows) {
  return rows >= kTileRows ? kPanelVectors : lesser(4, (kRegisters - 1) / (rows + 1));
}

constexpr int tallest_tile(int64_t vectors) {
  return vectors <= kPanelVectors ? kTileRows : (kRegisters - 1) / 4 - 1;
}

template <class R>
struct UnscaledOperands {
  using Real = R;
  using Word = R;
  static constexpr int trailer = 0, temporaries = 0;
  static constexpr bool transposes = true;

  static FUSED_INLINE Vec<R> finish(Vec<R> sum, const char*, const Vec<R>*) { return sum; }
};

template <class R>
struct RealOperands : UnscaledOperands<R> {
  using Real = R;
  using Operand = R;
  using V = Vec<Real>;
  static constexpr DType dtype = kSame<Real, float> ? DType::float32 : DType::float64;
  static constexpr int per_word = 1;

  static FUSED_INLINE V multiply_add(V sum, V a, V b) { return sum + a * b; }

  template <class Visitor>
  static FUSED_INLINE void visit_source(DType source, Visitor visit) {
    visit_storage<Real>(source, visit);
  }

  // Consecutive words of one row that runs along the depth.
  template <class Storage, class Count>
  static FUSED_INLINE V along_depth(const char* row, int64_t first, Count count) {
    return load<Real, Storage>(row, first, count);
  }

  // One word of consecutive columns, from rows that run across the depth.
  template <class Storage, class Count>
  static FUSED_INLINE V across_depth(const char* row, const char* /*next_row*/, int64_t first, Count count) {
    return load<Real, Storage>(row, first, count);
  }
};

#ifdef __AVX512BF16__
struct PairOperands : UnscaledOperands<float> {
  using Operand = BFloat16;
  using V = Floats;
  static constexpr DType dtype = DType::bfloat16;
  static constexpr int per_word = 2;

  static FUSED_INLINE V multiply_add(V sum, V a, V b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  // Floats are rounded as they are read.
  template <class Visitor>
  static FUSED_INLINE void visit_source(DType source, Visitor visit) {
    source == DType::float32 ? visit(float{}) : visit(BFloat16{});
  }

  template <class Storage, class Count>
  static FUSED_INLINE V along_depth(const char* row, int64_t first, Count count) {
    constexpr int lanes = kLanes<float>;
    if constexpr (kSame<Storage, BFloat16>) {
      return V(read_lanes<Vec<uint16_t>>(row + 2 * first, count));
    } else if constexpr (kSame<Count, Full>) {
      return V(_mm512_cvtne2ps_pbh(load<float>(row, first + lanes, count), load<float>(row, first, count)));
    } else {
      return V(_mm512_cvtne2ps_pbh(load<float>(row, first + lanes, int(greater(count - lanes, 0))),
                                   load<float>(row, first, int(lesser(count, lanes)))));
    }
  }

  template <class Storage, class Count>
  static FUSED_INLINE V across_depth(const char* row, const char* next_row, int64_t first, Count count) {
    const auto words = [&](const char* from) FUSED_LAMBDA {
      return zero_extend(kSame<Storage, BFloat16>
                             ? read_lanes<Halves>(from + 2 * first, count)
                             : Halves(_mm512_cvtneps_pbh(load<float>(from, first, count))));
    };
    return V(next_row ? words(row) | words(next_row) << 16 : words(row));
  }
};
#endif

}  // namespace
}  // namespace fused_rnn::cpu
