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
      : Base{params, params.tracks[direction], where},
        is_last_(where.t == (direction == 1 ? 0 : int(params.timeline.sequence.steps) - 1)) {}

  FUSED_DEVICE bool has_record() const { return site.exists && track.records; }

  // A carried value, or its product with W_hh, as it enters the step.
  FUSED_DEVICE Real entering(Real value) const { return site.reset ? Real(0) : value; }

  // Leaves `a` as it is where there is no token.
  template <int Gates>
  FUSED_DEVICE void load_input_products(T (&a)[Gates], int unit) const {
    if (!site.exists) return;
    const T* from = track.a.template at<T>(site.token) + unit;
    FUSED_UNROLL
    for (int g = 0; g < Gates; ++g, from += p.hidden) a[g] = *from;
  }

  // The saves need has_record.
  template <class Field = T>
  FUSED_DEVICE void save(int64_t field, int index, Real value) const {
    this->template record<Field>(field)[index] = narrow<Field>(value);
  }

  // Padding is saved as zeros, since the weight gradients' products run over it.
  FUSED_DEVICE void save_operand(int64_t field, int unit, Real value) const {
    save(field, unit, this->if_active(value));
  }

  template <int Begin, int End>
  FUSED_DEVICE void save_kept(const Unit<Real>& u, int unit) const {
    T* to = this->record(p.record.kept) + (Begin * p.hidden + unit);
    FUSED_UNROLL
    for (int i = Begin; i < End; ++i, to += p.hidden) *to = narrow<T>(u.kept[i]);
  }

  template <class Cell>
  FUSED_DEVICE void save_first_stage(const Unit<Real>& u, int unit) const {
    save_kept<0, Cell::traits.first_kept>(u, unit);
    if constexpr (Cell::traits.states > kC) save<Real>(p.record.states[kC], unit, u.c);
  }

  FUSED_DEVICE void advance_c(int unit, Real carried, Real next) const {
    this->carried_c()[unit] = advance(true, unit, carried, next, track.c_states, track.c_n);
  }

  // `operand` gets the unit's part of the next product.
  FUSED_DEVICE void advance_h(int unit, Real carried, Real next, T& operand) const {
    const Real h = advance(false, unit, carried, next, track.h_states, track.h_n);
    operand = this->as_operand(this->dropped(h, unit));
    this->carried_h()[unit] = h;
    if (site.exists && track.output)
      track.output.template at<T>(site.token)[unit] = narrow<T>(this->if_active(h));
    if (has_record()) save_operand(p.record.states[kH], unit, entering(carried));
  }

 private:
  FUSED_DEVICE Real advance(bool is_c, int unit, Real carried, Real next, const View& states,
                            const View& final_state) const {
    if (p.has_extras) {
      if (p.has_zoneout) next = zoneout(this->zoneout_share(is_c, unit), entering(carried), next);
      if (states && site.exists) *site.template in<T>(states, unit) = narrow<T>(this->if_active(next));
    }
    if (!site.active) next = carried;
    if (is_last_ && final_state) {
      static_cast<T*>(final_state.data)[site.row * final_state.row_stride + unit * final_state.unit_stride] =
          narrow<T>(next);
    }
    return next;
  }

  const bool is_last_;
};

}  // namespace fused_rnn::cuda
