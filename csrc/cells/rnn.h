#pragma once

#include "core/stage.h"

namespace fused_rnn {

// h' = tanh(a + e) or relu(a + e). Keeps h'.
template <bool Relu>
struct Rnn {
  static constexpr CellTraits traits{.gates = 1, .first_gates = 1, .kept = 1, .first_kept = 1};

  template <class V>
  static FUSED_INLINE void first(Unit<V>& u) {
    const V sum = u.a[0] + u.e[0];
    if constexpr (Relu) {
      u.next_h = sum < 0 ? V{} : sum;  // a NaN passes
    } else {
      u.next_h = Activation<V>::tanh(sum);
    }
    u.kept[0] = u.next_h;
  }

  template <class V>
  static FUSED_INLINE void first_backward(const Unit<V>& u, Unit<V>& d) {
    if constexpr (Relu) {
      d.a[0] = u.kept[0] <= 0 ? V{} : d.next_h;
    } else {
      d.a[0] = d.next_h * tanh_slope(u.kept[0]);
    }
  }
};

}  // namespace fused_rnn
