// The vector type of the instruction set that the including file is compiled for. All of simd/ has
// internal linkage, so that no function built for one instruction set can stand in for another's.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "core/macros.h"

#define FUSED_LAMBDA __attribute__((always_inline))
#ifdef __clang__
#define FUSED_UNROLL _Pragma("unroll")  // with a count, it would unroll before inlining has fixed the bounds
#else
#define FUSED_UNROLL _Pragma("GCC unroll 32")
#endif
// For long chains of dependent steps, which GCC would emit one after the other.
#ifdef __clang__
#define FUSED_INTERLEAVE
#else
#define FUSED_INTERLEAVE __attribute__((optimize("schedule-insns", "sched-pressure")))
#endif

namespace fused_rnn::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 15;  // without a fused multiply-add, one holds the product
#endif

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFusedMultiplyAdd = true;
#else
constexpr bool kFusedMultiplyAdd = false;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);
// As many T as a register has lanes of Real.
template <class Real, class T = Real>
using Vec = typename VectorOf<T, kLanes<Real>>::type;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

FUSED_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
FUSED_INLINE constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

template <class Real>
FUSED_INLINE Vec<Real> splat(Real x) {
  return x - Vec<Real>{};  // folds to a broadcast, which x + 0 would not
}

template <class T>
FUSED_INLINE T read(const char* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
FUSED_INLINE void write(char* to, T value) {
  memcpy(to, &value, sizeof value);
}

// For a loaded value with several uses. GCC would load it again for each of up to three multiply-adds.
template <class V>
FUSED_INLINE V in_register(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

template <class Real, class T>
FUSED_INLINE Vec<Real, T> lane_numbers() {
  Vec<Real, T> numbers{};
  FUSED_UNROLL
  for (int lane = 0; lane < kLanes<Real>; ++lane) numbers[lane] = lane;
  return numbers;
}

// A count of lanes is either Full or an int. Lanes past the count read as zero and are not written.
struct Full {};

template <class V>
FUSED_INLINE V read_lanes(const char* from, Full) {
  return read<V>(from);
}
template <class V>
FUSED_INLINE void write_lanes(char* to, V value, Full) {
  write(to, value);
}

template <class V>
FUSED_INLINE V read_lanes(const char* from, int count) {
  V value{};
  constexpr int size = sizeof(value[0]);
#if defined(__AVX512F__)
  if constexpr (size >= 4) return V(_mm512_maskz_loadu_ps((1u << count * (size / 4)) - 1, from));
  if constexpr (size == 2 && sizeof(V) == 64) return V(_mm512_maskz_loadu_epi16((1ull << count) - 1, from));
  if constexpr (size == 2 && sizeof(V) == 32) return V(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#elif defined(__AVX2__)
  if constexpr (size >= 4) {
    const auto mask = __m256i(lane_numbers<float, int>() < count * (size / 4));
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }
#endif
  FUSED_UNROLL
  for (int lane = 0; lane < int(sizeof(V)) / size; ++lane) {
    if (lane < count) value[lane] = read<__typeof__(value[0])>(from + lane * size);
  }
  return value;
}

template <class V>
FUSED_INLINE void write_lanes(char* to, V value, int count) {
  constexpr int size = sizeof(value[0]);
#if defined(__AVX512F__)
  if constexpr (size >= 4) return _mm512_mask_storeu_ps(to, (1u << count * (size / 4)) - 1, __m512(value));
  if constexpr (size == 2) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(value));
#elif defined(__AVX2__)
  if constexpr (size >= 4) {
    const auto mask = __m256i(lane_numbers<float, int>() < count * (size / 4));
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), mask, __m256(value));
  }
#endif
  FUSED_UNROLL
  for (int lane = 0; lane < int(sizeof(V)) / size; ++lane) {
    if (lane < count) write(to + lane * size, value[lane]);
  }
}

// Calls visit(first, count) for each vector of `total` elements.
template <int Lanes, class Visitor>
FUSED_INLINE void for_vectors(int64_t total, Visitor visit) {
  int64_t first = 0;
  for (; first + Lanes <= total; first += Lanes) visit(first, Full{});
  if (first < total) visit(first, int(total - first));
}

}  // namespace
}  // namespace fused_rnn::cpu
