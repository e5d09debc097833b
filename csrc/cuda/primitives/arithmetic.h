// Number formats and the tensor cores.
#pragma once

#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

FUSED_DEVICE float float_of_bits(uint32_t bits) { return __uint_as_float(bits); }
FUSED_DEVICE uint32_t bits_of_float(float value) { return __float_as_uint(value); }

FUSED_DEVICE float float_of_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FUSED_DEVICE uint16_t round_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

FUSED_DEVICE uint16_t round_to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// The tensor cores would otherwise cut the low bits off, which biases a sum.
FUSED_DEVICE float round_to_tf32(float value) {
  uint32_t bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

// Within 1 ulp. A denormal result, and that of an infinite x, is 0.
FUSED_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

// Within 2 ulp. A denormal result is 0.
FUSED_INLINE float two_to_the(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

#define FUSED_MMA(shape_and_types)                                                                          \
  asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))

// sums (16, 8) += a (16, 8 words) times b (8 words, 8), by a whole warp; float32 means TF32. With
// g = lane / 4 and q = lane % 4, a lane holds
//   a      word q of rows g and g + 8, then word q + 4 of the same rows
//   b      words q and q + 4 of column g
//   sums   columns 2q and 2q + 1 of row g, then of row g + 8
// Before sm_80 there is only float16, and the planner asks for nothing else.
template <DType Type>
FUSED_DEVICE void mma(float (&sums)[4], const Piece& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Type == DType::float16) FUSED_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (Type == DType::bfloat16) FUSED_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (Type == DType::float32) FUSED_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#else
  if constexpr (Type != DType::float16) __trap();
  FUSED_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.word[2 * half]), "r"(a.word[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

#undef FUSED_MMA

}  // namespace fused_rnn::cuda
