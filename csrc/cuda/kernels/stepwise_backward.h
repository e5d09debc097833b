// The kernels between a backward step's cuBLAS products. Whichever comes first takes in h's adjoint, and
// leaves the cell's share of it in inner_product for the others.
#pragma once

#include "cuda/kernels/backward_step.h"
#include "cuda/kernels/row.h"

namespace fused_rnn::cuda {

template <class T>
FUSED_DEVICE Routed<RealOf<T>> take_in_d_h(const BackwardStep<T>& step, int unit) {
  const Moment later = moment_of_step(step.p, block_y(), step.p.step + 1);
  const bool flows = product_flows(step.p.timeline, block_y(), later, step.site.row);
  return step.route_h(unit, step.carried_h()[unit], step.load_d_output(step.columns(unit)), flows,
                      flows ? step.product()[unit] : 0);
}

template <class Cell, class T, bool Norm>
class RowBackward {
  using Real = RealOf<T>;
  static constexpr int kGates = Cell::traits.gates, kFirstGates = Cell::traits.first_gates;
  static constexpr Link kLink = Cell::traits.link;

 public:
  FUSED_DEVICE explicit RowBackward(const BackwardParams& params)
      : p(params), step(params, block_y(), site_of_block(params)) {}

  FUSED_DEVICE void run_link() const {
    for_own_units<Norm>(p.hidden, [&](int unit) {
      step.next_operand()[kFirstGates * p.panel_stride + unit] =
          narrow<T>(step.if_active(second_stage(unit)));
    });
  }

  FUSED_DEVICE void run_cell() {
    Real* d_link = step.site.template row_of<Real>(step.track.d_link, p.inner_stride);
    Real link_means[2] = {};
    if constexpr (kLink == Link::normalize) {
      for_own_units<Norm>(p.hidden, [&](int unit) {
        d_link[unit] = through_gain(second_stage(unit), p.record.link, kGainC, kShiftC, unit, link_means);
      });
      average_over_row(link_means, p.hidden);
    }
    for_own_units<Norm>(p.hidden, [&](int unit) {
      Real adjoint = 0;
      if constexpr (kLink == Link::product) adjoint = step.active_or_zero(d_link, unit);
      if constexpr (kLink == Link::normalize) {
        adjoint = through_norm(d_link[unit], p.record.link, kScaleLink, unit, link_means);
      }
      first_stage(unit, adjoint);
    });
    if constexpr (Norm) normalize_gates();
  }

 private:
  FUSED_DEVICE Real saved(int64_t field, int index) const {
    return step.site.exists ? widen(step.record(field)[index]) : Real(0);
  }

  // From the adjoint of normal * gain + shift to that of normal, with its terms of the two means.
  FUSED_DEVICE Real through_gain(Real adjoint, int64_t normals, Weight gain, Weight shift, int index,
                                 Real* sums) const {
    const Real normal = saved(normals, index), d_normal = adjoint * step.weight(gain, index);
    step.add_to_gradient(gain, index, adjoint * normal);
    step.add_to_gradient(shift, index, adjoint);
    sums[0] += d_normal;
    sums[1] += d_normal * normal;
    return d_normal;
  }

  FUSED_DEVICE Real through_norm(Real d_normal, int64_t normals, Scale which, int index,
                                 const Real* means) const {
    const Real scale = step.site.exists ? step.template record<Real>(p.record.scales)[which] : Real(0);
    return normalize_backward(d_normal, saved(normals, index), means[0], means[1], scale);
  }

  // Returns the adjoint of `linked`.
  FUSED_DEVICE Real second_stage(int unit) const {
    Unit<Real> u{}, d{};
    step.template load_saved<Cell>(step.columns(unit)).fill(u);
    if (p.projection) {
      d.next_h = step.active_or_zero(step.inner_product(), unit);
    } else {
      const Routed<Real> d_h = take_in_d_h(step, unit);
      step.carried_h()[unit] = d_h.past_cell;
      step.inner_product()[unit] = d.next_h = d_h.to_cell;
    }
    Cell::second_backward(u, d);
    return d.linked;
  }

  FUSED_DEVICE void first_stage(int unit, Real d_link) {
    Unit<Real> u{}, d{};
    const Saved<Cell, T> record = step.template load_saved<Cell>(step.columns(unit));
    const Real carried_c = Cell::traits.states > kC ? step.carried_c()[unit] : Real(0);
    step.template load_peepholes<Cell>(u, unit);
    Routed<Real> d_h, d_c;
    if (p.projection || kLink != Link::none) {
      d_h.to_cell = step.active_or_zero(step.inner_product(), unit);
      if (!p.projection) d_h.past_cell = step.carried_h()[unit];
    } else {
      d_h = take_in_d_h(step, unit);
    }
    if constexpr (Cell::traits.states > kC) d_c = step.route_c(unit, carried_c);
    record.fill(u);
    d.next_h = d_h.to_cell;
    d.next_c = d_c.to_cell;
    d.link = kLink == Link::product ? step.dropped(d_link, unit) : d_link;
    Cell::first_backward(u, d);

    if (!p.projection) step.carried_h()[unit] = step.leaving(d_h.past_cell, d.h);
    if constexpr (Cell::traits.states > kC) step.carried_c()[unit] = step.leaving(d_c.past_cell, d.c);
    if constexpr (Cell::traits.has_peephole) {
      FUSED_UNROLL
      for (int i = 0; i < 3; ++i) step.add_to_gradient(kPeephole, i * p.hidden + unit, d.peephole[i]);
    }
    if constexpr (Norm) {
      through_gate_gains(unit, d);
    } else {
      store_gates<Cell::traits.separate_e>(unit, d.a, d.e);
    }
  }

  FUSED_DEVICE void through_gate_gains(int unit, const Unit<Real>& d) {
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) {
      const int index = g * p.hidden + unit;
      const Real d_e = Cell::traits.separate_e ? d.e[g] : d.a[g];
      d_normal_a()[index] = through_gain(d.a[g], p.record.normal_a, kGainIh, kBiasIh, index, gate_means);
      d_normal_e()[index] = through_gain(d_e, p.record.normal_e, kGainHh, kBiasHh, index, gate_means + 2);
    }
  }

  FUSED_DEVICE void normalize_gates() {
    average_over_row(gate_means, kGates * p.hidden);
    for_own_units<Norm>(p.hidden, [&](int unit) {
      Real d_a[kGates], d_e[kGates];
      FUSED_UNROLL
      for (int g = 0; g < kGates; ++g) {
        const int index = g * p.hidden + unit;
        d_a[g] = through_norm(d_normal_a()[index], p.record.normal_a, kScaleA, index, gate_means);
        d_e[g] = through_norm(d_normal_e()[index], p.record.normal_e, kScaleE, index, gate_means + 2);
      }
      store_gates<true>(unit, d_a, d_e);
    });
  }

  template <bool Separate>
  FUSED_DEVICE void store_gates(int unit, const Real* d_a, const Real* d_e) const {
    const auto gates = step.template narrow_gates<kGates, Separate>(d_a, d_e);
    step.store_operand(gates, step.next_operand() + unit, p.panel_stride);
    step.store_gates(gates, step.columns(unit));
  }

  FUSED_DEVICE Real* d_normal_a() const { return step.scratch(); }
  FUSED_DEVICE Real* d_normal_e() const { return step.scratch() + kGates * p.hidden; }

  const BackwardParams& p;
  const BackwardStep<T> step;
  Real gate_means[4] = {};  // normalize_backward's two, for a and then e
};

template <class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void projection_backward(FUSED_PARAMS(BackwardParams) p) {
  const BackwardStep<T> step(p, block_y(), site_of_block(p));
  for_own_units<false>(p.outputs, [&](int unit) {
    const auto d_h = take_in_d_h(step, unit);
    const T d_projected = narrow<T>(d_h.to_cell);
    step.carried_h()[unit] = step.leaving(d_h.past_cell, 0);
    step.inner_operand()[unit] = d_projected;
    if (step.site.exists) step.track.d_projected.template at<T>(step.site.token)[unit] = d_projected;
  });
}

template <class Cell, class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void link_backward(FUSED_PARAMS(BackwardParams) p) {
  RowBackward<Cell, T, false>(p).run_link();
}

template <class Cell, class T, bool Norm>
FUSED_KERNEL(kMaxRowThreads, 1)
void cell_backward(FUSED_PARAMS(BackwardParams) p) {
  RowBackward<Cell, T, Norm>(p).run_cell();
}

template <class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void initial_state_backward(FUSED_PARAMS(BackwardParams) p) {
  const BackwardStep<T> step(p, block_y(), site_of_block(p));
  if (step.track.d_h0) {
    for_own_units<false>(p.outputs, [&](int unit) {
      step.store_initial(step.track.d_h0, unit, take_in_d_h(step, unit).past_cell);
    });
  }
  if (step.track.d_c0) {
    for_own_units<false>(
        p.hidden, [&](int unit) { step.store_initial(step.track.d_c0, unit, step.carried_c()[unit]); });
  }
}

}  // namespace fused_rnn::cuda
