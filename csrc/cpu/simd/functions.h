// The functions of a user's cell, to a few units in the last place, with libm's values at their corners.
#pragma once

#include "core/program.h"
#include "cpu/simd/activation.h"

namespace fused_rnn::cpu {
namespace {

template <class Real>
struct VectorFunctions {
  using V = Vec<Real>;
  using Constants = ExpConstants<Real>;
  using Word = typename Constants::Bits;
  using Bits = Vec<Real, Word>;
  static constexpr bool kIsFloat = kSame<Real, float>;
  static constexpr int kMantissa = Constants::mantissa_bits;
  static constexpr Real kInfinity = __builtin_inf();
  // Adding this rounds to an integer, which it leaves in the lowest bits.
  static constexpr Real kRounder = Real(3ull << (kMantissa - 1));

  static FUSED_INLINE V round(V x) {
    constexpr Real whole = Real(1ull << kMantissa);  // from here on there are no fractions
    const Bits sign = Bits(x) & Bits(splat(Real(-0.0)));
    const V size = V(Bits(x) ^ sign);
    return size < whole ? V(Bits((size + whole) - whole) | sign) : x;
  }

  static FUSED_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
    return kIsFloat ? V(_mm512_sqrt_ps(__m512(x))) : V(_mm512_sqrt_pd(__m512d(x)));
#elif defined(__AVX2__)
    return kIsFloat ? V(_mm256_sqrt_ps(__m256(x))) : V(_mm256_sqrt_pd(__m256d(x)));
#else
    return each_lane(x, [&](int i) { return kIsFloat ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]); });
#endif
  }

  static FUSED_INLINE V exp(V x) {
    constexpr Real limit = kIsFloat ? 110 : 800;  // past overflow and underflow
    x = x < -limit ? splat(-limit) : x;
    x = x > limit ? splat(limit) : x;
    const V n = nearest(x * Real(1.4426950408889634)), half = nearest(n * Real(0.5));
    const V rest = x - n * Constants::ln2_high - n * Constants::ln2_low;
    return (1 + small_expm1(rest)) * power_of_two(half) * power_of_two(n - half);
  }
  static FUSED_INLINE V expm1(V x) { return x * x < Real(0.12) ? small_expm1(x) : exp(x) - 1; }

  // x = m 2^n with m between sqrt(1/2) and sqrt(2), and log(m) = 2 atanh((m - 1) / (m + 1)).
  static FUSED_INLINE V log(V x) {
    const Bits low = Bits(splat(Real(0.7071067811865476))), shifted = Bits(x) + (Bits(splat(Real(1))) - low);
    const V n = V((shifted >> kMantissa) + Bits(splat(kRounder))) - (kRounder + Constants::exponent_bias);
    const V m = V((shifted & ((Word(1) << kMantissa) - 1)) + low), s = (m - 1) / (m + 1);
    const V tail = polynomial<kIsFloat ? 4 : 10>(s * s, [](int i) { return 2.0 / (2 * i + 3); }) * s * s * s;
    const V value = n * Constants::ln2_high + (2 * s + (tail + n * Constants::ln2_low));
    const V corner = x == 0 ? splat(-kInfinity) : splat(Real(__builtin_nan("")));
    return x > 0 ? (x < kInfinity ? value : x) : corner;
  }
  // The quotient undoes the rounding of 1 + x.
  static FUSED_INLINE V log1p(V x) {
    const V sum = 1 + x;
    return sum == 1 ? x : sum == kInfinity ? x : log(sum) * (x / (sum - 1));
  }

  static FUSED_INLINE V sin(V x) { return wave<false>(x); }
  static FUSED_INLINE V cos(V x) { return wave<true>(x); }

  static FUSED_INLINE V erf(V x) {
    if constexpr (!kIsFloat) return each_lane(x, [&](int i) { return __builtin_erf(x[i]); });
    // atanh(erf(x)) / x in powers of x^2: a minimax fit to erf's relative error up to 4, where it is 1.
    constexpr double fit[] = {1.12837925,     0.102769897,     -1.95432745e-4, -6.14625998e-4,
                              8.44623205e-05, -4.75475571e-06, 2.21712215e-08, 5.68889471e-09};
    const V square = x * x > 16 ? splat(Real(16)) : x * x;
    return Activation<V>::tanh(x * polynomial<8>(square, [&](int i) { return fit[i]; }));
  }

  // atan(x) = pi/2 + atan(-1 / x) = pi/4 + atan((x - 1) / (x + 1)), which brings x within tan(pi/8) of 0.
  static FUSED_INLINE V atan(V x) {
    const Bits sign = Bits(x) & Bits(splat(Real(-0.0)));
    const V size = V(Bits(x) ^ sign), one = splat(Real(1)), eighth = splat(Real(0.7853981633974483));
    const auto is_far = size > Real(2.414213562373095), is_near = size < Real(0.414213562373095);
    const V r = (is_far ? -one : is_near ? size : size - 1) / (is_far ? size : is_near ? one : size + 1);
    const V tail =
        polynomial<kIsFloat ? 8 : 19>(r * r, [](int i) { return (i % 2 ? 1.0 : -1.0) / (2 * i + 3); });
    return V(Bits((is_far ? 2 * eighth : is_near ? V{} : eighth) + (r + r * r * r * tail)) ^ sign);
  }

  // Python has turned the usual exponents into products and roots.
  static FUSED_INLINE V pow(V x, V y) {
    return each_lane(
        x, [&](int i) { return kIsFloat ? __builtin_powf(x[i], y[i]) : __builtin_pow(x[i], y[i]); });
  }

 private:
  template <class Function>
  static FUSED_INLINE V each_lane(V result, Function function) {
    for (int i = 0; i < kLanes<Real>; ++i) result[i] = function(i);
    return result;
  }

  // coefficient(i) goes with x^i.
  template <int Terms, class Coefficient>
  static FUSED_INLINE V polynomial(V x, Coefficient coefficient) {
    V sum = splat(Real(coefficient(Terms - 1)));
    FUSED_UNROLL
    for (int i = Terms - 2; i >= 0; --i) sum = sum * x + Real(coefficient(i));
    return sum;
  }

  static FUSED_INLINE double inverse_factorial(int n) {
    double factorial = 1;
    FUSED_UNROLL
    for (int i = 2; i <= n; ++i) factorial *= i;
    return 1 / factorial;
  }

  static FUSED_INLINE V nearest(V x) { return (x + kRounder) - kRounder; }
  static FUSED_INLINE V power_of_two(V n) {
    return V(Bits(n + (kRounder + Constants::exponent_bias)) << kMantissa);
  }
  // For x up to ln(2) / 2 in size.
  static FUSED_INLINE V small_expm1(V x) {
    return x + x * x * polynomial<kIsFloat ? 6 : 12>(x, [](int i) { return inverse_factorial(i + 2); });
  }

  // sin(x) = (-1)^n sin(x - n pi), and cos(x) = (-1)^n sin(x - (n - 1/2) pi).
  template <bool Cosine>
  static FUSED_INLINE V wave(V x) {
    // The first three parts of pi are so short that their multiples are exact up to the limit.
    constexpr Real parts[] = {
        kIsFloat ? 0x1.92p+1 : 0x1.921fb548p+1, kIsFloat ? 0x1.fb8p-11 : -0x1.de973dc8p-30,
        kIsFloat ? -0x1.5ep-22 : -0x1.9d9cceb8p-61, kIsFloat ? 0x1.0b4612p-33 : -0x1.1fc8f8cbb5bf7p-92};
    constexpr Real limit = kIsFloat ? 1e4 : 1e7, offset = Cosine ? 0.5 : 0;
    const auto is_large = x * x > limit * limit;
    Word any_large = 0;
    for (int i = 0; i < kLanes<Real>; ++i) any_large |= is_large[i];
    const V rounded = (x * Real(0.3183098861837907) + offset) + kRounder, turns = rounded - kRounder - offset;
    const V r = x - turns * parts[0] - turns * parts[1] - turns * parts[2] - turns * parts[3];
    const V tail = polynomial<kIsFloat ? 6 : 11>(
        r * r, [](int i) { return (i % 2 ? 1 : -1) * inverse_factorial(2 * i + 3); });
    const V value = V(Bits(r + r * r * r * tail) ^ Bits(rounded) << (8 * sizeof(Real) - 1));
    if (!any_large) return value;
    return each_lane(x, [&](int i) {
      return !is_large[i] ? value[i] : Cosine ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
    });
  }
};

}  // namespace
}  // namespace fused_rnn::cpu

template <class V>
struct fused_rnn::program::Functions : cpu::VectorFunctions<decltype(V{}[0] + 0)> {};
