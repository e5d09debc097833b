// sigmoid and tanh, to a few units in the last place over the whole range. A NaN stays a NaN.
#pragma once

#include "core/stage.h"
#include "cpu/simd/vector.h"

namespace fused_rnn::cpu {
namespace {

template <class Real>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  static constexpr int mantissa_bits = 23, exponent_bias = 127;
  static constexpr float to_zero = -88, to_infinity = 89;  // where 2^n below becomes 0 and infinity
  static constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  // (expm1(r) - r) / r^2, highest power first: a minimax fit to expm1's relative error.
  static constexpr float series[] = {1.388250993e-3f, 8.366580345e-3f, 4.166720178e-2f, 1.666654318e-1f,
                                     0.5f};
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr int mantissa_bits = 52, exponent_bias = 1023;
  static constexpr double to_zero = -709, to_infinity = 710;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  static constexpr double series[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                      1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                      1. / 120,        1. / 24,        1. / 6,        1. / 2};
};

template <class Real>
struct VectorActivation {
  using V = Vec<Real>;
  using Constants = ExpConstants<Real>;

  static FUSED_INLINE V sigmoid(V x) {
    const Exponential e(-clamp(x, -Constants::to_infinity, -Constants::to_zero));
    return 1 / (e.power * (e.r * e.slope + 1) + 1);
  }

  // By way of expm1, which keeps small values' relative accuracy.
  static FUSED_INLINE V tanh(V x) {
    const Exponential e(clamp(x + x, -40, 40));
    const V expm1 = e.power * e.r * e.slope + (e.power - 1);
    return expm1 / (expm1 + 2);
  }

 private:
  // exp(x) = power * (1 + r * slope), where power = 2^n and |r| <= ln(2) / 2.
  struct Exponential {
    V power, r, slope;

    FUSED_INLINE explicit Exponential(V x) {
      using Bits = Vec<Real, typename Constants::Bits>;
      // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
      constexpr Real rounder = Real(3ull << (Constants::mantissa_bits - 1)) + Constants::exponent_bias;
      const V rounded = x * Real(1.4426950408889634) + rounder, n = rounded - rounder;
      power = V(Bits(rounded) << Constants::mantissa_bits);
      if constexpr (kFusedMultiplyAdd && kSame<Real, float>) {
        r = x - n * (Constants::ln2_high + Constants::ln2_low);
      } else {
        r = x - n * Constants::ln2_high - n * Constants::ln2_low;
      }
      slope = splat(Constants::series[0]);
      FUSED_UNROLL
      for (unsigned i = 1; i < sizeof Constants::series / sizeof(Real); ++i) {
        slope = slope * r + Constants::series[i];
      }
      slope = slope * r + 1;
    }
  };

  static FUSED_INLINE V clamp(V x, Real low, Real high) {
    // x86's min and max return their second operand when it is a NaN.
#if defined(__AVX512F__)
    if constexpr (kSame<Real, float>) return _mm512_min_ps(splat(high), _mm512_max_ps(splat(low), x));
#elif defined(__AVX2__)
    if constexpr (kSame<Real, float>) return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
#endif
    x = x < low ? splat(low) : x;
    return x > high ? splat(high) : x;
  }
};

}  // namespace
}  // namespace fused_rnn::cpu

template <class V>
struct fused_rnn::Activation {
  static FUSED_INLINE V sigmoid(V x) { return cpu::VectorActivation<decltype(x[0] + 0)>::sigmoid(x); }
  static FUSED_INLINE V tanh(V x) { return cpu::VectorActivation<decltype(x[0] + 0)>::tanh(x); }
};
