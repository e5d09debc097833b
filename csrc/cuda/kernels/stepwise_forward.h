// The kernels between a forward step's cuBLAS products. Normalising needs no product, so it stays in a
// kernel.
#pragma once

#include "cuda/kernels/forward_step.h"
#include "cuda/kernels/row.h"

namespace fused_rnn::cuda {

template <class Cell, class T>
class RowForward {
  using Real = RealOf<T>;
  static constexpr int kGates = Cell::traits.gates, kFirstGates = Cell::traits.first_gates;
  static constexpr int kKept = Cell::traits.kept, kFirstKept = Cell::traits.first_kept;
  static constexpr Link kLink = Cell::traits.link;

 public:
  FUSED_DEVICE explicit RowForward(const ForwardParams& params)
      : p(params), step(params, block_y(), site_of_block(params)) {}

  FUSED_DEVICE void run_cell() {
    if (p.layer_norm) {
      find_moments(p, kGates * p.hidden, moments, [&](int scale, int index) { return raw(scale, index); });
      save_scale(kScaleA, moments[kScaleA]);
      save_scale(kScaleE, moments[kScaleE]);
    }
    for_own_units(p, p.hidden, [&](int unit) { first_stage(unit); });
    if constexpr (kLink == Link::normalize) {
      const Real* link = step.scratch() + kFirstKept * p.hidden;
      Moments<Real> of_link[1];
      find_moments(p, p.hidden, of_link, [&](int, int unit) { return link[unit]; });
      save_scale(kScaleLink, of_link[0]);
      for_own_units(p, p.hidden, [&](int unit) {
        const Real normal = normalize(link[unit], of_link[0].mean, of_link[0].scale);
        step.save(p.record.link, unit, normal);
        second_stage(unit, normal * step.weight(kGainC, unit) + step.weight(kShiftC, unit));
      });
    }
  }

  FUSED_DEVICE void run_link() {
    for_own_units(p, p.hidden, [&](int unit) {
      second_stage(unit, step.inner_product()[unit] + step.weight(kBiasHh, kFirstGates * p.hidden + unit));
    });
  }

 private:
  // W_ih x for kScaleA, and W_hh h for kScaleE.
  FUSED_DEVICE Real raw(int which, int index) const {
    if (which == kScaleA) return widen(step.input_product(index));
    return p.zero_product ? Real(0) : step.entering(step.product()[index]);
  }

  // The same after layer norm and the bias: a or e.
  FUSED_DEVICE Real gate_term(int which, int index) const {
    const bool is_a = which == kScaleA;
    Real value = raw(which, index);
    if (p.layer_norm) value = normal(which, value) * step.weight(is_a ? kGainIh : kGainHh, index);
    return value + step.weight(is_a ? kBiasIh : kBiasHh, index);
  }

  FUSED_DEVICE Real normal(int which, Real value) const {
    return normalize(value, moments[which].mean, moments[which].scale);
  }

  FUSED_DEVICE void save_scale(Scale which, const Moments<Real>& found) const {
    if (thread_index() == 0) step.template save<Real>(p.record.scales, which, found.scale);
  }

  FUSED_DEVICE void load_a(Unit<Real>& u, int unit) const {
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) u.a[g] = gate_term(kScaleA, g * p.hidden + unit);
  }

  // With a projection h has other units than the cell, which therefore does not read it.
  FUSED_DEVICE Real load_h(int unit) const { return p.projection ? Real(0) : step.carried_h()[unit]; }

  FUSED_DEVICE void first_stage(int unit) const {
    Unit<Real> u{};
    load_a(u, unit);
    FUSED_UNROLL
    for (int g = 0; g < kFirstGates; ++g) u.e[g] = gate_term(kScaleE, g * p.hidden + unit);
    const Real h = load_h(unit), c = Cell::traits.has_c ? step.carried_c()[unit] : Real(0);
    u.h = step.entering(h);
    u.c = step.entering(c);
    step.template load_peepholes<Cell>(u, unit);
    Cell::first(u);

    step.template save_kept<0, kFirstKept>(u, unit);
    if (p.layer_norm && step.has_record()) {
      FUSED_NO_UNROLL
      for (int index = unit; index < kGates * p.hidden; index += p.hidden) {
        step.save(p.record.normal_a, index, normal(kScaleA, raw(kScaleA, index)));
        step.save(p.record.normal_e, index, normal(kScaleE, raw(kScaleE, index)));
      }
    }
    if constexpr (Cell::traits.has_c) step.advance_c(unit, c, u.next_c);
    if constexpr (kLink == Link::none) {
      emit(unit, h, u.next_h);
    } else {
      FUSED_UNROLL
      for (int i = 0; i < kFirstKept; ++i) step.scratch()[i * p.hidden + unit] = u.kept[i];
    }
    if constexpr (kLink == Link::normalize) step.scratch()[kFirstKept * p.hidden + unit] = u.link;
    if constexpr (kLink == Link::product) to_inner_product(p.record.link, unit, step.dropped(u.link, unit));
  }

  FUSED_DEVICE void second_stage(int unit, Real linked) const {
    Unit<Real> u{};
    load_a(u, unit);
    FUSED_UNROLL
    for (int i = 0; i < kFirstKept; ++i) u.kept[i] = step.scratch()[i * p.hidden + unit];
    const Real h = load_h(unit);
    u.h = step.entering(h);
    u.linked = linked;
    Cell::second(u);
    step.template save_kept<kFirstKept, kKept>(u, unit);
    emit(unit, h, u.next_h);
  }

  FUSED_DEVICE void emit(int unit, Real carried, Real next_h) const {
    if (p.projection) {
      to_inner_product(p.record.unprojected, unit, next_h);
    } else {
      step.next_operand()[unit] = step.advance_h(unit, carried, next_h);
    }
  }

  FUSED_DEVICE void to_inner_product(int64_t field, int unit, Real value) const {
    step.inner_operand()[unit] = narrow<T>(value);
    step.save(field, unit, value);
  }

  const ForwardParams& p;
  const ForwardStep<T> step;
  Moments<Real> moments[2];  // of a and e
};

template <class Cell, class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void cell_forward(FUSED_PARAMS(ForwardParams) p) {
  RowForward<Cell, T>(p).run_cell();
}

template <class Cell, class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void link_forward(FUSED_PARAMS(ForwardParams) p) {
  RowForward<Cell, T>(p).run_link();
}

template <class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void projection_forward(FUSED_PARAMS(ForwardParams) p) {
  const ForwardStep<T> step(p, block_y(), site_of_block(p));
  for_own_units(p, p.outputs, [&](int unit) {
    step.next_operand()[unit] = step.advance_h(unit, step.carried_h()[unit], step.inner_product()[unit]);
  });
}

}  // namespace fused_rnn::cuda
