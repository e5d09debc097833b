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
  // (tanh(r) - r) / r^3 in powers of r^2, highest first: a minimax fit to tanh's relative error.
  static constexpr float series[] = {0.131102224f, -0.333312646f};
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr int mantissa_bits = 52, exponent_bias = 1023;
  static constexpr double to_zero = -709, to_infinity = 710;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  static constexpr double series[] = {6404582. / 10854718875,
                                      -929569. / 638512875,
                                      21844. / 6081075,
                                      -1382. / 155925,
                                      62. / 2835,
                                      -17. / 315,
                                      2. / 15,
                                      -1. / 3};
};

// Both rest on exp(2y) = 2^n (1 + t) / (1 - t), where t = tanh(y - n ln(2) / 2). The series for t is half as
// long as the one for exp, and its fraction joins the division that is needed anyway.
template <class Real>
struct VectorActivation {
  using V = Vec<Real>;
  using Constants = ExpConstants<Real>;

  static FUSED_INLINE V sigmoid(V x) {
    const Reduced<-1> e(clamp(x, -Constants::to_infinity, -Constants::to_zero));
    const V slope = e.series * e.square + e.scale;  // t = slope * rest
    const V below = 1 - slope * e.rest;
    return below / (e.power * (1 + slope * e.rest) + below);
  }

  // For small x, n is 0 and this is t itself, which keeps its relative accuracy.
  static FUSED_INLINE V tanh(V x) {
    const Reduced<2> e(clamp(x, -20, 20));
    const V t = e.series * (e.square * e.rest) + e.rest, less = e.power - 1, more = e.power + 1;
    return (more * t + less) / (less * t + more);
  }

 private:
  // For exp(Factor * x): power = 2^n, and t = scale * rest + series * rest^3.
  template <int Factor>
  struct Reduced {
    static constexpr Real scale = Factor / Real(2);
    static constexpr int terms = sizeof Constants::series / sizeof(Real);
    V power, rest, square, series;

    FUSED_INLINE explicit Reduced(V x) {
      using Bits = Vec<Real, typename Constants::Bits>;
      // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
      constexpr Real rounder = Real(3ull << (Constants::mantissa_bits - 1)) + Constants::exponent_bias;
      constexpr Real high = Constants::ln2_high / Factor, low = Constants::ln2_low / Factor;
      const V rounded = x * Real(Factor * 1.4426950408889634) + rounder, n = rounded - rounder;
      power = V(Bits(rounded) << Constants::mantissa_bits);
      rest = kFusedMultiplyAdd && kSame<Real, float> ? x - n * (high + low) : x - n * high - n * low;
      square = rest * rest;
      series = splat(coefficient(0));
      FUSED_UNROLL
      for (int i = 1; i < terms; ++i) series = series * square + coefficient(i);
    }

    // The scale is a power of two, so moving it from `rest` into the series is exact.
    static FUSED_INLINE constexpr Real coefficient(int i) {
      Real value = Constants::series[i] * scale;
      for (; i < terms; ++i) value *= scale * scale;
      return value;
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
