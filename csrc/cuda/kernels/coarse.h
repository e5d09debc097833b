// The tile kernel's lane type in a layer of 16 bits: a float, with activations of half the length. Their
// relative error is below 4e-5, a tenth of the rounding that float16 then adds.
#pragma once

#include <string.h>

#include "cuda/kernels/numbers.h"

namespace fused_rnn {
namespace cuda {

struct Coarse {
  float value;

  Coarse() = default;
  FUSED_INLINE Coarse(float from) : value(from) {}
  friend FUSED_INLINE Coarse operator+(Coarse a, Coarse b) { return a.value + b.value; }
  friend FUSED_INLINE Coarse operator-(Coarse a, Coarse b) { return a.value - b.value; }
  friend FUSED_INLINE Coarse operator*(Coarse a, Coarse b) { return a.value * b.value; }
  friend FUSED_INLINE bool operator==(Coarse a, Coarse b) { return a.value == b.value; }
  friend FUSED_INLINE bool operator<(Coarse a, Coarse b) { return a.value < b.value; }
  friend FUSED_INLINE bool operator<=(Coarse a, Coarse b) { return a.value <= b.value; }
};

template <class T>
using LaneOf = std::conditional_t<sizeof(T) == 2, Coarse, float>;

// The same values in another lane type.
template <class To, class From>
FUSED_DEVICE Unit<To> as_lanes(const Unit<From>& from) {
  Unit<To> to;
  static_assert(sizeof to == sizeof from);
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace cuda

template <>
struct Activation<cuda::Coarse> {
  static FUSED_INLINE cuda::Coarse sigmoid(cuda::Coarse x) { return falling(x.value * -kLog2E); }

  // Near zero the difference loses its digits, and x itself is closer.
  static FUSED_INLINE cuda::Coarse tanh(cuda::Coarse x) {
    const float far = 1 - 2 * falling(x.value * (2 * kLog2E));
    return fabsf(x.value) < 0.01f ? x.value : far;
  }

 private:
  static constexpr float kLog2E = 1.44269504f;
  static FUSED_INLINE float falling(float x) { return cuda::reciprocal(1 + cuda::two_to_the(x)); }
};

}  // namespace fused_rnn
