#pragma once

#include "core/stage.h"

namespace fused_rnn {

// c' = f*c + i*g and h' = o*tanh(c'), or with Norm h' = o*tanh(LN(c')) in a second stage.
// Keeps the gates, and with Norm that tanh.
template <bool Peephole, bool Norm>
struct Lstm {
  static constexpr CellTraits traits{.gates = 4,
                                     .first_gates = 4,
                                     .kept = Norm ? 5 : 4,
                                     .first_kept = 4,
                                     .link = Norm ? Link::normalize : Link::none,
                                     .states = 2,
                                     .has_peephole = Peephole,
                                     .takes_norm = Norm};
  enum { I, F, G, O, Squashed };
  enum { PeepI, PeepF, PeepO };

  template <class V>
  static FUSED_INLINE void first(Unit<V>& u) {
    using Act = Activation<V>;
    u.kept[I] = Act::sigmoid(peep(u.a[I] + u.e[I], u.peephole[PeepI], u.c));
    u.kept[F] = Act::sigmoid(peep(u.a[F] + u.e[F], u.peephole[PeepF], u.c));
    u.kept[G] = Act::tanh(u.a[G] + u.e[G]);
    u.next_c = next_c(u);
    u.kept[O] = Act::sigmoid(peep(u.a[O] + u.e[O], u.peephole[PeepO], u.next_c));
    if constexpr (Norm) {
      u.link = u.next_c;
    } else {
      u.next_h = u.kept[O] * Act::tanh(u.next_c);
    }
  }

  template <class V>
  static FUSED_INLINE void second(Unit<V>& u) {
    u.kept[Squashed] = Activation<V>::tanh(u.linked);
    u.next_h = u.kept[O] * u.kept[Squashed];
  }

  template <class V>
  static FUSED_INLINE void second_backward(const Unit<V>& u, Unit<V>& d) {
    d.linked = d.next_h * u.kept[O] * tanh_slope(u.kept[Squashed]);
  }

  template <class V>
  static FUSED_INLINE void first_backward(const Unit<V>& u, Unit<V>& d) {
    const V i = u.kept[I], f = u.kept[F], g = u.kept[G], o = u.kept[O];
    const V c = next_c(u);
    const V squashed = Norm ? u.kept[Squashed] : Activation<V>::tanh(c);
    const V through_h = Norm ? d.link : d.next_h * o * tanh_slope(squashed);
    d.a[O] = d.next_h * squashed * sigmoid_slope(o);
    const V d_c = peep(d.next_c + through_h, u.peephole[PeepO], d.a[O]);
    d.a[I] = d_c * g * sigmoid_slope(i);
    d.a[F] = d_c * u.c * sigmoid_slope(f);
    d.a[G] = d_c * i * tanh_slope(g);
    d.c = peep(peep(d_c * f, u.peephole[PeepI], d.a[I]), u.peephole[PeepF], d.a[F]);
    if constexpr (Peephole) {
      d.peephole[PeepI] = d.a[I] * u.c;
      d.peephole[PeepF] = d.a[F] * u.c;
      d.peephole[PeepO] = d.a[O] * c;
    }
  }

 private:
  template <class V>
  static FUSED_INLINE V next_c(const Unit<V>& u) {
    return u.kept[F] * u.c + u.kept[I] * u.kept[G];
  }

  template <class V>
  static FUSED_INLINE V peep(V sum, const V& weight, V seen) {
    return Peephole ? sum + weight * seen : sum;
  }
};

}  // namespace fused_rnn
