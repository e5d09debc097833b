// Storage types, the reals that they are computed in, and the activations.
#pragma once

#include <math.h>

#include <type_traits>

#include "core/stage.h"
#include "cuda/primitives/arithmetic.h"

namespace fused_rnn {

template <>
struct Activation<float> {
  static FUSED_INLINE float sigmoid(float x) { return cuda::reciprocal(1 + expf(-x)); }
  static FUSED_INLINE float tanh(float x) { return tanhf(x); }
};

template <>
struct Activation<double> {
  static FUSED_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
  static FUSED_INLINE double tanh(double x) { return ::tanh(x); }
};

namespace cuda {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, Half>       ? DType::float16
                           : std::is_same_v<T, BFloat16> ? DType::bfloat16
                           : std::is_same_v<T, float>    ? DType::float32
                                                         : DType::float64;

// Returns visit(T{}) for the storage type of `dtype`.
template <class Visitor>
auto visit_dtype(DType dtype, Visitor&& visit) {
  if (dtype == DType::float16) return visit(Half{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  return dtype == DType::float32 ? visit(float{}) : visit(double{});
}

FUSED_DEVICE float widen(Half x) { return float_of_half(uint16_t(x)); }
FUSED_DEVICE float widen(BFloat16 x) { return float_of_bits(uint32_t(x) << 16); }
FUSED_DEVICE float widen(float x) { return x; }
FUSED_DEVICE double widen(double x) { return x; }

template <class T>
FUSED_DEVICE T narrow(RealOf<T> x) {
  if constexpr (std::is_same_v<T, Half>) {
    return Half(round_to_half(x));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return BFloat16(round_to_bfloat16(x));
  } else {
    return x;
  }
}

// For views whose dtype is known only at run time.
template <class Real>
FUSED_DEVICE Real load_any(const View& view, int64_t index) {
  if (view.dtype == DType::float32) return static_cast<const float*>(view.data)[index];
  if (view.dtype == DType::float16) return widen(static_cast<const Half*>(view.data)[index]);
  if (view.dtype == DType::bfloat16) return widen(static_cast<const BFloat16*>(view.data)[index]);
  return Real(static_cast<const double*>(view.data)[index]);
}

template <class Real>
FUSED_DEVICE void store_any(const View& view, int64_t index, Real value) {
  if (view.dtype == DType::float32) {
    static_cast<float*>(view.data)[index] = float(value);
  } else if (view.dtype == DType::float16) {
    static_cast<Half*>(view.data)[index] = narrow<Half>(float(value));
  } else if (view.dtype == DType::bfloat16) {
    static_cast<BFloat16*>(view.data)[index] = narrow<BFloat16>(float(value));
  } else {
    static_cast<double*>(view.data)[index] = value;
  }
}

template <class Int>
FUSED_DEVICE Int smaller(Int a, Int b) {
  return a < b ? a : b;
}
template <class Int>
FUSED_DEVICE Int larger(Int a, Int b) {
  return a < b ? b : a;
}

}  // namespace cuda
}  // namespace fused_rnn
