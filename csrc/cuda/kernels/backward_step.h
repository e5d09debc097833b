// The adjoint of forward_step.h, for every backward schedule.
//
// h's adjoint reaches a step in two parts: one carried in the track, and the product of the later step's gate
// adjoints with W_hh. Step -1 only joins the two, which gives the initial state's adjoint.
#pragma once

#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {

// What has reached a unit of h or c, as it was loaded.
template <class T>
struct Arrived {
  RealOf<T> carried = 0;
  T from_output{}, from_states{};
};

// An adjoint on its way back through zoneout.
template <class Real>
struct Routed {
  Real to_cell = 0, past_cell = 0;
};

// A unit's record, as it was loaded.
template <class Cell, class T>
struct Saved {
  T kept[Cell::traits.kept] = {};
  T h{};
  RealOf<T> c = 0;

  FUSED_DEVICE void fill(Unit<RealOf<T>>& u) const {
    FUSED_UNROLL
    for (int i = 0; i < Cell::traits.kept; ++i) u.kept[i] = widen(kept[i]);
    u.h = widen(h);
    u.c = c;
  }
};

// Whether the product that follows `step + 1` counts for this row.
FUSED_DEVICE bool product_flows(const Timeline& timeline, int direction, int64_t step, int row) {
  const Site later = site_of_step(timeline, direction, step + 1, row);
  return later.active && !later.reset;
}

template <class T>
struct BackwardStep : Step<T, BackwardParams, BackwardTrack> {
  using Base = Step<T, BackwardParams, BackwardTrack>;
  using Base::p;
  using Base::site;
  using Base::track;
  using Real = RealOf<T>;

  FUSED_DEVICE BackwardStep(const BackwardParams& params, int direction, const Site& where)
      : Base{params, params.tracks[direction], where} {}

  template <class Cell>
  FUSED_DEVICE Saved<Cell, T> load_saved(int unit) const {
    Saved<Cell, T> saved;
    if (!site.exists) return saved;
    FUSED_UNROLL
    for (int i = 0; i < Cell::traits.kept; ++i)
      saved.kept[i] = this->record(p.record.kept)[i * p.hidden + unit];
    if constexpr (Cell::traits.reads_h) saved.h = this->record(p.record.h)[unit];
    if constexpr (Cell::traits.has_c) saved.c = this->template record<Real>(p.record.c)[unit];
    return saved;
  }

  FUSED_DEVICE Arrived<T> load_d_h(int unit) const {
    return {this->carried_h()[unit], given(track.d_output, unit), given(track.d_h_states, unit)};
  }
  FUSED_DEVICE Arrived<T> load_d_c(int unit) const {
    return {this->carried_c()[unit], T{}, given(track.d_c_states, unit)};
  }

  FUSED_DEVICE Routed<Real> route_h(int unit, Arrived<T> arrived, bool flows, Real product) const {
    if (flows) arrived.carried += this->dropped(product, unit);
    return route(false, unit, arrived);
  }
  FUSED_DEVICE Routed<Real> route_c(int unit, const Arrived<T>& arrived) const {
    return route(true, unit, arrived);
  }

  // What the earlier step gets.
  FUSED_DEVICE Real leaving(Real past_cell, Real through_cell) const {
    return site.reset ? Real(0) : past_cell + if_active(through_cell);
  }

  FUSED_DEVICE Real if_active(Real value) const { return site.active ? value : Real(0); }

  // A product may have left out the rows that are not active.
  FUSED_DEVICE Real active_or_zero(const Real* product, int unit) const {
    return site.active ? product[unit] : Real(0);
  }

  // Stores one gate's adjoints for the weight gradients, and returns its part of the next operand.
  FUSED_DEVICE T store_gate(int index, Real d_a, Real d_e, bool separate) const {
    const T operand = narrow<T>(if_active(separate ? d_e : d_a));
    if (site.exists) {
      track.d_e.template at<T>(site.token)[index] = operand;
      if (separate) track.d_a.template at<T>(site.token)[index] = narrow<T>(if_active(d_a));
    }
    return operand;
  }

  FUSED_DEVICE void store_initial(const View& result, int unit, Real value) const {
    if (result) store_any(result, site.row * result.row_stride + unit * result.unit_stride, value);
  }

  // One thread owns each sum, so the order of its terms is fixed.
  FUSED_DEVICE void add_to_gradient(Weight which, int index, Real term) const {
    if (p.row_sums_at[which] >= 0 && site.active) {
      site.template row_of<Real>(track.row_sums, p.row_sums_stride)[p.row_sums_at[which] + index] += term;
    }
  }

 private:
  FUSED_DEVICE T given(const View& gradient, int unit) const {
    return gradient && site.exists ? *site.template in<const T>(gradient, unit) : T{};
  }

  FUSED_DEVICE Routed<Real> route(bool is_c, int unit, const Arrived<T>& arrived) const {
    if (!site.active) return {.past_cell = arrived.carried};
    const Real total = arrived.carried + widen(arrived.from_output) + widen(arrived.from_states);
    Routed<Real> routed{.to_cell = total};
    if (p.has_zoneout)
      zoneout_backward(this->zoneout_share(is_c, unit), total, routed.past_cell, routed.to_cell);
    return routed;
  }
};

}  // namespace fused_rnn::cuda
