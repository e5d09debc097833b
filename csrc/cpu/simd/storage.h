// Loads and stores between vectors of reals and the four storage types.
#pragma once

#include "core/problem.h"
#include "cpu/simd/vector.h"

namespace fused_rnn::cpu {
namespace {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

using Floats = Vec<float>;
using Words = Vec<float, uint32_t>;
using Halves = Vec<float, uint16_t>;

FUSED_INLINE Words zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

FUSED_INLINE Floats widen(Halves halves, BFloat16) { return Floats(zero_extend(halves) << 16); }

FUSED_INLINE Halves narrow(Floats x, BFloat16) {
  const Words bits = Words(x);
  const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  return __builtin_convertvector((x == x ? nearest_even : bits | 0x400000) >> 16, Halves);
}

FUSED_INLINE Floats widen(Halves halves, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Words bits = zero_extend(halves), size = bits & 0x7fff;
  const Words subnormal = Words(__builtin_convertvector(Vec<float, int>(size), Floats) * 0x1p-24f);
  const Words rebiased = (size << 13) + (size >= 0x7c00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
  return Floats((size < 0x400 ? subnormal : rebiased) | (bits & 0x8000) << 16);
#endif
}

FUSED_INLINE Halves narrow(Floats x, Float16) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(x), size = bits & 0x7fffffff;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Words not_finite = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words rounded = size >= 143 << 23 ? not_finite : size < 113 << 23 ? subnormal : normal;
  return __builtin_convertvector(rounded | ((bits >> 16) & 0x8000), Halves);
#endif
}

// The elements from number `first` on.
template <class Real, class Storage = Real, class Count>
FUSED_INLINE Vec<Real> load(const char* data, int64_t first, Count count) {
  const char* from = data + first * sizeof(Storage);
  if constexpr (kSame<Real, Storage>) {
    return read_lanes<Vec<Real>>(from, count);
  } else {
    return widen(read_lanes<Halves>(from, count), Storage{});
  }
}

template <class Storage, class V, class Count>
FUSED_INLINE void store(char* data, int64_t first, V value, Count count) {
  char* to = data + first * sizeof(Storage);
  if constexpr (sizeof(Storage) == 2) {
    write_lanes(to, narrow(value, Storage{}), count);
  } else {
    write_lanes(to, value, count);
  }
}

// For sums that are padded to whole vectors: a partial store would stall the next row's load.
template <class Real>
FUSED_INLINE void add_to(char* data, int64_t first, Vec<Real> value) {
  store<Real>(data, first, load<Real>(data, first, Full{}) + value, Full{});
}

// Calls visit(Storage{}). Doubles are only ever stored as doubles.
template <class Real, class Visitor>
FUSED_INLINE void visit_storage(DType dtype, Visitor visit) {
  if constexpr (kSame<Real, float>) {
    if (dtype == DType::bfloat16) return visit(BFloat16{});
    if (dtype == DType::float16) return visit(Float16{});
  }
  visit(Real{});
}

}  // namespace
}  // namespace fused_rnn::cpu
