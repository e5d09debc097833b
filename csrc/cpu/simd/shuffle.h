// What moves values between lanes: transposition, sums and narrowing.
#pragma once

#include "cpu/simd/vector.h"

namespace fused_rnn::cpu {
namespace {

// b's lanes are numbered after a's.
template <int... Lane, class V>
FUSED_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Lane...});
#endif
}

// In runs of Width lanes: a0 b0 a2 b2 ..., or with Odd, a1 b1 a3 b3 ...
template <int Width, bool Odd, int... Lane, class V>
FUSED_INLINE V butterfly(V a, V b) {
  constexpr int lanes = sizeof(V) / sizeof(a[0]);
  if constexpr (sizeof...(Lane) < lanes) {
    constexpr int lane = sizeof...(Lane);
    return butterfly<Width, Odd, Lane..., (lane & Width ? lanes + lane - Width : lane) + Odd * Width>(a, b);
  } else {
    return shuffle<Lane...>(a, b);
  }
}

template <int Width = 1, class V, int Lanes>
FUSED_INLINE void transpose(V (&rows)[Lanes]) {
  if constexpr (Width < Lanes) {
    FUSED_UNROLL
    for (int row = 0; row < Lanes; ++row) {
      if (row & Width) continue;
      const V a = rows[row], b = rows[row | Width];
      rows[row] = butterfly<Width, false>(a, b);
      rows[row | Width] = butterfly<Width, true>(a, b);
    }
    transpose<2 * Width>(rows);
  }
}

// a0 a2 a4 ... b0 b2 b4 ...
template <int... Lane, class V>
FUSED_INLINE V even_lanes(V a, V b) {
  if constexpr (sizeof...(Lane) < sizeof(V) / sizeof(a[0])) {
    return even_lanes<Lane..., 2 * sizeof...(Lane)>(a, b);
  } else {
    return shuffle<Lane...>(a, b);
  }
}

// Lane i of the result combines values[i]'s lanes. Count is at most the number of lanes. If it is a power of
// two, the further lanes repeat those.
template <int Count, int Width = 1, class V, class Combine>
FUSED_INLINE V combine_each(const V* values, Combine combine) {
  if constexpr (Width * sizeof(values[0][0]) == sizeof(V)) {
    return values[0];
  } else {
    V pairs[(Count + 1) / 2];
    FUSED_UNROLL
    for (int i = 0; i < Count; i += 2) {
      const V a = values[i], b = values[lesser(i + 1, Count - 1)];
      pairs[i / 2] = combine(butterfly<Width, false>(a, b), butterfly<Width, true>(a, b));
    }
    return combine_each<(Count + 1) / 2, 2 * Width>(pairs, combine);
  }
}

template <int Count, class V>
FUSED_INLINE V sum_each(const V* values) {
  return combine_each<Count>(values, [](V a, V b) FUSED_LAMBDA { return a + b; });
}

}  // namespace
}  // namespace fused_rnn::cpu
