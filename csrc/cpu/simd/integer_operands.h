// The arithmetic of the integer products. A word holds two int16 or four int8 values, and a lane sums their
// products in an int32. kernels.h's ScaledDepth has the layout, with the trailers that `finish` reads.
#pragma once

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#include "cpu/simd/storage.h"

#if defined(__AVX512VNNI__)
#define FUSED_VNNI ""
#elif defined(__AVXVNNI__)
#define FUSED_VNNI "%{vex%} "
#endif

namespace fused_rnn::cpu {
namespace {

using Integers = Vec<float, int32_t>;
using Shorts = VectorOf<int16_t, 2 * kLanes<float>>::type;

#ifdef __AVX2__
FUSED_INLINE Integers multiply_pairs(Integers a, Integers b) {
#ifdef __AVX512F__
  return Integers(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
  return Integers(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}

// The trailer of either operand is its scale.
struct Int16Operands {
  using Real = float;
  using Word = int32_t;
  static constexpr int per_word = 2, trailer = 1;
  static constexpr bool transposes = true;

#ifdef FUSED_VNNI
  static constexpr int temporaries = 0, instructions = 1;
  // Given the intrinsic, GCC 12 copies each sum to another register and back.
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
    asm(FUSED_VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
    return sum;
  }
#else
  static constexpr int temporaries = 1, instructions = 2;
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
    return in_register(sum + multiply_pairs(a, b));
  }
#endif

  // a's scale comes last, since it may be tiny.
  static FUSED_INLINE Floats finish(Integers sum, const char* a, const Floats* b) {
    return __builtin_convertvector(sum, Floats) * b[0] * read<float>(a);
  }
};
#endif

// a's trailer is its scale and its zero point; b's is its scale and the sum of its values, which lie within
// 127 of zero.
struct Int8Operands {
  using Real = float;
  using Word = int32_t;
  static constexpr int per_word = 4, trailer = 2;
  static constexpr bool transposes = false;

#if defined(FUSED_VNNI)
  static constexpr int lowest = 0, temporaries = 0, instructions = 1;  // `lowest` of a's values
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
    asm(FUSED_VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
    return sum;
  }
#elif defined(__AVX2__)
  static constexpr int lowest = -128, temporaries = 3, instructions = 4;
  // vpmaddubsw saturates at 32,767. With a's sign moved to b, a pair is at most 2 * 128 * 127.
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
#ifdef __AVX512F__
    const __m512i turned =
        _mm512_mask_sub_epi8(__m512i(b), _mm512_movepi8_mask(__m512i(a)), __m512i{}, __m512i(b));
    const auto pairs = Integers(_mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(a)), turned));
#else
    const __m256i turned = _mm256_sign_epi8(__m256i(b), __m256i(a));
    const auto pairs = Integers(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(a)), turned));
#endif
    return in_register(sum + multiply_pairs(pairs, Integers{} + 0x10001));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr int lowest = -128, temporaries = 0, instructions = 1;
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
    return Integers(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
  }
#else
  static constexpr int lowest = -128, temporaries = 3, instructions = 8;
  static FUSED_INLINE Integers multiply_add(Integers sum, Integers a, Integers b) {
    using Unsigned = VectorOf<uint16_t, 2 * kLanes<float>>::type;
    const auto even = [](Integers x) FUSED_LAMBDA { return Shorts(Unsigned(x) << 8) >> 8; };
    const auto pairs = Integers(even(a) * even(b) + (Shorts(a) >> 8) * (Shorts(b) >> 8));
    return sum + (Integers(Words(pairs) << 16) >> 16) + (pairs >> 16);
  }
#endif

  static FUSED_INLINE Floats finish(Integers sum, const char* a, const Floats* b) {
    return (__builtin_convertvector(sum, Floats) - read<float>(a + 4) * b[1]) * b[0] * read<float>(a);
  }
};

}  // namespace
}  // namespace fused_rnn::cpu
