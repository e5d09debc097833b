// The adjoint of forward_step.h, for every backward schedule.
//
// h's adjoint reaches a step in two parts: one carried in the track, and the product of the later step's gate
// adjoints with W_hh. Step -1 only joins the two, which gives the initial state's adjoint.
#pragma once

#include "cuda/kernels/site.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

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

// A unit's adjoints of W_ih x and W_hh h, as they are stored. The second is its part of the next operand.
template <class T, int Gates, bool Separate>
struct GateAdjoints {
  T a[Gates], e[Gates];
};

// Whether the product of the step that came before, going backwards, counts for this row.
FUSED_DEVICE bool product_flows(const Timeline& timeline, int direction, const Moment& of_that_step,
                                int row) {
  return fate_of(timeline, direction == 1, of_that_step, row) == Fate::run;
}

template <class T>
struct BackwardColumns {
  RecordColumns<T> record;
  Column<T> d_a, d_e;
  const T* d_output;  // at the view's first step and row

  FUSED_DEVICE BackwardColumns(const BackwardParams& p, const BackwardTrack& track, int unit)
      : record(p, track, unit),
        d_a(track.d_a, unit),
        d_e(track.d_e, unit),
        d_output(static_cast<const T*>(track.d_output.data) + unit * track.d_output.unit_stride) {}
};

template <class T, bool Plain = false>
struct BackwardStep : Step<T, BackwardParams, BackwardTrack, Plain> {
  using Base = Step<T, BackwardParams, BackwardTrack, Plain>;
  using Base::if_active;
  using Base::p;
  using Base::site;
  using Base::track;
  using Real = RealOf<T>;
  using Columns = BackwardColumns<T>;

  FUSED_DEVICE BackwardStep(const BackwardParams& params, int direction, const Site& where)
      : Base{params, params.tracks[direction], where} {}

  FUSED_DEVICE Columns columns(int unit) const { return {p, track, unit}; }

  template <class Cell>
  FUSED_DEVICE Saved<Cell, T> load_saved(const Columns& own) const {
    Saved<Cell, T> saved;
    if (!site.exists) return saved;
    const T* from = own.record.kept.at(site);
    FUSED_UNROLL
    for (int i = 0; i < Cell::traits.kept; ++i, from += p.hidden) saved.kept[i] = *from;
    if constexpr (Cell::traits.reads_h) saved.h = *own.record.h.at(site);
    if constexpr (Cell::traits.states > kC) saved.c = *own.record.c.at(site);
    return saved;
  }

  FUSED_DEVICE const T* d_output(const Columns& own) const {
    return own.d_output + site.index_in(track.d_output, 0);
  }
  FUSED_DEVICE T load_d_output(const Columns& own) const { return site.exists ? *d_output(own) : T{}; }

  FUSED_DEVICE Routed<Real> route_h(int unit, Real carried, T d_output, bool flows, Real product) const {
    if (flows) carried += this->dropped(product, unit);
    return route(false, unit, carried + if_active(widen(d_output)), track.d_h_states);
  }
  FUSED_DEVICE Routed<Real> route_c(int unit, Real carried) const {
    return route(true, unit, carried, track.d_c_states);
  }

  // What the earlier step gets.
  FUSED_DEVICE Real leaving(Real past_cell, Real through_cell) const {
    return site.reset ? Real(0) : past_cell + if_active(through_cell);
  }

  // A product may have left out the rows that are not active.
  FUSED_DEVICE Real active_or_zero(const Real* product, int unit) const {
    return site.active ? product[unit] : Real(0);
  }

  template <int Gates, bool Separate>
  FUSED_DEVICE GateAdjoints<T, Gates, Separate> narrow_gates(const Real* d_a, const Real* d_e) const {
    GateAdjoints<T, Gates, Separate> gates;
    FUSED_UNROLL
    for (int g = 0; g < Gates; ++g) {
      gates.a[g] = narrow<T>(if_active(d_a[g]));
      gates.e[g] = Separate ? narrow<T>(if_active(d_e[g])) : gates.a[g];
    }
    return gates;
  }

  template <int Gates, bool Separate>
  FUSED_DEVICE void store_operand(const GateAdjoints<T, Gates, Separate>& gates, T* operand,
                                  int panel_stride) const {
    FUSED_UNROLL
    for (int g = 0; g < Gates; ++g, operand += panel_stride) *operand = this->as_operand(gates.e[g]);
  }

  template <int Gates, bool Separate>
  FUSED_DEVICE void store_gates(const GateAdjoints<T, Gates, Separate>& gates, const Columns& own) const {
    if (!site.exists) return;
    store_unit(gates.a, own.d_a.at(site));
    if constexpr (Separate) store_unit(gates.e, own.d_e.at(site));
  }

  FUSED_DEVICE void store_initial(const View& result, int unit, Real value) const {
    if (result) store_any(result, site.row * result.row_stride + unit * result.unit_stride, value);
  }

  // Each sum gets one term per launch, so their order is fixed.
  FUSED_DEVICE void add_to_gradient(Weight which, int index, Real term) const {
    if (p.row_sums_at[which] >= 0 && site.active) {
      Real* sums = site.template row_of<Real>(track.row_sums, p.row_sums_stride);
      add_in_memory(sums + p.row_sums_at[which] + index, term);
    }
  }

 private:
  FUSED_DEVICE T given(const View& gradient, int unit) const {
    return gradient && site.exists ? *site.template in<const T>(gradient, unit) : T{};
  }

  template <int Gates>
  FUSED_DEVICE void store_unit(const T (&values)[Gates], T* to) const {
    FUSED_UNROLL
    for (int g = 0; g < Gates; ++g, to += p.hidden) *to = values[g];
  }

  FUSED_DEVICE Routed<Real> route(bool is_c, int unit, Real adjoint, const View& d_states) const {
    if (!site.active) return {.past_cell = adjoint};
    Routed<Real> routed{.to_cell = adjoint};
    if (this->has_extras()) {
      routed.to_cell = adjoint += widen(given(d_states, unit));
      if (p.has_zoneout)
        zoneout_backward(this->zoneout_share(is_c, unit), adjoint, routed.past_cell, routed.to_cell);
    }
    return routed;
  }
};

}  // namespace fused_rnn::cuda
