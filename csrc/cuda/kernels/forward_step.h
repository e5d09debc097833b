// What wraps the cell in every forward schedule: resets, lengths, zoneout, results and records.
// A row that is not active runs the cell too, on whatever it finds, and the result is dropped here.
#pragma once

#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {

template <class T>
struct ForwardColumns {
  RecordColumns<T> record;
  Column<T> a, output;

  FUSED_DEVICE ForwardColumns(const ForwardParams& p, const ForwardTrack& track, int unit)
      : record(p, track, unit), a(track.a, unit), output(track.output, unit) {}
};

template <class T, bool Plain = false>
struct ForwardStep : Step<T, ForwardParams, ForwardTrack, Plain> {
  using Base = Step<T, ForwardParams, ForwardTrack, Plain>;
  using Base::p;
  using Base::site;
  using Base::track;
  using Real = RealOf<T>;
  using Columns = ForwardColumns<T>;

  FUSED_DEVICE ForwardStep(const ForwardParams& params, int direction, const Site& where)
      : Base{params, params.tracks[direction], where},
        is_last_(where.t == (direction == 1 ? 0 : int(params.timeline.sequence.steps) - 1)) {}

  FUSED_DEVICE Columns columns(int unit) const { return {p, track, unit}; }
  FUSED_DEVICE bool has_record() const { return site.exists && track.records; }

  // A carried value, or its product with W_hh, as it enters the step.
  FUSED_DEVICE Real entering(Real value) const { return site.reset ? Real(0) : value; }

  // The same value as it leaves the step, given the cell's result.
  FUSED_DEVICE Real leaving(bool is_c, int unit, Real carried, Real next) const {
    if (this->has_extras()) {
      const View& states = is_c ? track.c_states : track.h_states;
      if (p.has_zoneout) next = zoneout(this->zoneout_share(is_c, unit), entering(carried), next);
      if (states && site.exists) *site.template in<T>(states, unit) = narrow<T>(this->if_active(next));
    }
    return site.active ? next : entering(carried);
  }

  // The unit's part of the next product.
  FUSED_DEVICE T operand_of(Real h, int unit) const {
    return this->as_operand(narrow<T>(this->dropped(h, unit)));
  }

  // Leaves `a` as it is where there is no token.
  template <int Gates>
  FUSED_DEVICE void load_input_products(T (&a)[Gates], const Columns& own) const {
    if (!site.exists) return;
    const T* from = own.a.at(site);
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

  FUSED_DEVICE void save_h(const Columns& own, Real carried) const {
    *own.record.h.at(site) = narrow<T>(this->if_active(entering(carried)));
  }

  template <int Begin, int End>
  FUSED_DEVICE void save_kept(const Unit<Real>& u, const Columns& own) const {
    T* to = own.record.kept.at(site) + Begin * p.hidden;
    FUSED_UNROLL
    for (int i = Begin; i < End; ++i, to += p.hidden) *to = narrow<T>(u.kept[i]);
  }

  template <class Cell>
  FUSED_DEVICE void save_first_stage(const Unit<Real>& u, const Columns& own) const {
    save_kept<0, Cell::traits.first_kept>(u, own);
    if constexpr (Cell::traits.states > kC) *own.record.c.at(site) = u.c;
  }

  FUSED_DEVICE void store_output(const Columns& own, Real h) const {
    if (site.exists && track.output) *own.output.at(site) = narrow<T>(this->if_active(h));
  }

  FUSED_DEVICE void store_final(bool is_c, int unit, Real value) const {
    const View& to = is_c ? track.c_n : track.h_n;
    if (to) static_cast<T*>(to.data)[site.row * to.row_stride + unit * to.unit_stride] = narrow<T>(value);
  }

  // These two end a step whose state is carried in global memory.
  FUSED_DEVICE void advance_c(int unit, Real carried, Real next) const {
    const Real c = this->carried_c()[unit] = leaving(true, unit, carried, next);
    if (is_last_) store_final(true, unit, c);
  }

  FUSED_DEVICE void advance_h(int unit, Real carried, Real next) const {
    const Real h = leaving(false, unit, carried, next);
    this->next_operand()[unit] = operand_of(h, unit);
    this->carried_h()[unit] = h;
    store_output(columns(unit), h);
    if (has_record()) save_h(columns(unit), carried);
    if (is_last_) store_final(false, unit, h);
  }

 private:
  const bool is_last_;
};

}  // namespace fused_rnn::cuda
