#pragma once

#include "core/stage.h"

namespace fused_rnn {

// h' = (1-z)*n + z*h. With ResetAfter, n = tanh(a_n + r*e_n) in one stage. Without, the second stage has
// n = tanh(a_n + W_hn (r*h) + b_hn). Keeps the gates, and with ResetAfter e_n.
template <bool ResetAfter>
struct Gru {
  static constexpr CellTraits traits{.gates = 3,
                                     .first_gates = ResetAfter ? 3 : 2,
                                     .kept = ResetAfter ? 4 : 3,
                                     .first_kept = ResetAfter ? 4 : 2,
                                     .link = ResetAfter ? Link::none : Link::product,
                                     .reads_h = true,
                                     .separate_e = ResetAfter,
                                     .takes_norm = ResetAfter};
  enum { R, Z, N, Recurrent };

  template <class V>
  static FUSED_INLINE void first(Unit<V>& u) {
    u.kept[R] = Activation<V>::sigmoid(u.a[R] + u.e[R]);
    u.kept[Z] = Activation<V>::sigmoid(u.a[Z] + u.e[Z]);
    if constexpr (ResetAfter) {
      u.kept[Recurrent] = u.e[N];
      blend(u, u.a[N] + u.kept[R] * u.e[N]);
    } else {
      u.link = u.kept[R] * u.h;
    }
  }

  template <class V>
  static FUSED_INLINE void second(Unit<V>& u) {
    blend(u, u.a[N] + u.linked);
  }

  template <class V>
  static FUSED_INLINE void second_backward(const Unit<V>& u, Unit<V>& d) {
    d.linked = candidate_adjoint(u, d);
  }

  template <class V>
  static FUSED_INLINE void first_backward(const Unit<V>& u, Unit<V>& d) {
    const V r = u.kept[R], z = u.kept[Z];
    d.a[N] = candidate_adjoint(u, d);
    d.a[Z] = d.next_h * (u.h - u.kept[N]) * sigmoid_slope(z);
    if constexpr (ResetAfter) {
      // An infinite e_n saturates n; its zero adjoint must not become 0 * inf.
      d.a[R] = d.a[N] == 0 ? V{} : d.a[N] * u.kept[Recurrent] * sigmoid_slope(r);
      d.e[R] = d.a[R];
      d.e[Z] = d.a[Z];
      d.e[N] = d.a[N] * r;
      d.h = d.next_h * z;
    } else {
      d.a[R] = d.link * u.h * sigmoid_slope(r);
      d.h = d.next_h * z + d.link * r;
    }
  }

 private:
  template <class V>
  static FUSED_INLINE void blend(Unit<V>& u, V candidate) {
    u.kept[N] = Activation<V>::tanh(candidate);
    u.next_h = (1 - u.kept[Z]) * u.kept[N] + u.kept[Z] * u.h;
  }

  template <class V>
  static FUSED_INLINE V candidate_adjoint(const Unit<V>& u, const Unit<V>& d) {
    return d.next_h * (1 - u.kept[Z]) * tanh_slope(u.kept[N]);
  }
};

}  // namespace fused_rnn
