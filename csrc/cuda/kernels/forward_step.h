// What wraps the cell in every forward schedule: resets, lengths, zoneout, results and records.
// A row that is not active runs the cell too, on whatever it finds, and the result is dropped here.
#pragma once

#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {

template <class T>
struct ForwardStep : Step<T, ForwardParams, ForwardTrack> {
  using Base = Step<T, ForwardParams, ForwardTrack>;
  using Base::p;
  using Base::site;
  using Base::track;
  using Real = RealOf<T>;

  FUSED_DEVICE ForwardStep(const ForwardParams& params, int direction, const Site& where)
      : Base{params, params.tracks[direction], where}, reverse_(direction == 1) {}

  FUSED_DEVICE bool has_record() const { return site.exists && track.records; }

  FUSED_DEVICE T input_product(int index) const {
    return site.exists ? track.a.template at<T>(site.token)[index] : T{};
  }

  // A carried value, or its product with W_hh, as it enters the step.
  FUSED_DEVICE Real entering(Real value) const { return site.reset ? Real(0) : value; }

  // Padding is saved as zeros, since the weight gradients' products run over it.
  template <class Field = T>
  FUSED_DEVICE void save(int64_t field, int index, Real value) const {
    if (has_record())
      this->template record<Field>(field)[index] = narrow<Field>(site.active ? value : Real(0));
  }

  template <int Begin, int End>
  FUSED_DEVICE void save_kept(const Unit<Real>& u, int unit) const {
    FUSED_UNROLL
    for (int i = Begin; i < End; ++i) save(p.record.kept, i * p.hidden + unit, u.kept[i]);
  }

  FUSED_DEVICE void advance_c(int unit, Real carried, Real next) const {
    save<Real>(p.record.c, unit, entering(carried));
    this->carried_c()[unit] = advance(true, unit, carried, next, track.c_states, track.c_n);
  }

  // Returns the unit's part of the next operand.
  FUSED_DEVICE T advance_h(int unit, Real carried, Real next) const {
    save(p.record.h, unit, entering(carried));
    const Real h = advance(false, unit, carried, next, track.h_states, track.h_n);
    this->carried_h()[unit] = h;
    show(track.output, unit, h);
    return narrow<T>(this->dropped(h, unit));
  }

 private:
  FUSED_DEVICE void show(const View& sequence, int unit, Real value) const {
    if (sequence && site.exists)
      *site.template in<T>(sequence, unit) = narrow<T>(site.active ? value : Real(0));
  }

  FUSED_DEVICE Real advance(bool is_c, int unit, Real carried, Real next, const View& states,
                            const View& final_state) const {
    if (p.has_zoneout) next = zoneout(this->zoneout_share(is_c, unit), entering(carried), next);
    if (!site.active) next = carried;
    show(states, unit, next);
    if (site.t == (reverse_ ? 0 : p.timeline.sequence.steps - 1) && final_state) {
      static_cast<T*>(final_state.data)[site.row * final_state.row_stride + unit * final_state.unit_stride] =
          narrow<T>(next);
    }
    return next;
  }

  bool reverse_;
};

}  // namespace fused_rnn::cuda
