// The kernels between a forward step's cuBLAS products. Normalising needs no product, so it stays in a
// kernel.
#pragma once

#include "cuda/kernels/forward_step.h"
#include "cuda/kernels/row.h"

namespace fused_rnn::cuda {

template <class Cell, class T, bool Norm>
class RowForward {
  using Real = RealOf<T>;
  static constexpr int kGates = Cell::traits.gates, kFirstGates = Cell::traits.first_gates;
  static constexpr int kKept = Cell::traits.kept, kFirstKept = Cell::traits.first_kept;
  static constexpr Link kLink = Cell::traits.link;

 public:
  FUSED_DEVICE explicit RowForward(const ForwardParams& params)
      : p(params), step(params, block_y(), site_of_block(params)) {}

  FUSED_DEVICE void run_cell() {
    if constexpr (Norm) {
      const T* a = step.track.a.template at<T>(step.site.token);
      find_moments(kGates * p.hidden, moments, [&](int which, int index) {
        return which == kScaleE ? load_product(index) : step.site.exists ? widen(a[index]) : Real(0);
      });
      save_scale(kScaleA, moments[kScaleA]);
      save_scale(kScaleE, moments[kScaleE]);
    }
    for_own_units<Norm>(p.hidden, [&](int unit) { first_stage(unit); });
    if constexpr (kLink == Link::normalize) {
      const Real* link = step.scratch() + kFirstKept * p.hidden;
      Moments<Real> of_link[1];
      find_moments(p.hidden, of_link, [&](int, int unit) { return link[unit]; });
      save_scale(kScaleLink, of_link[0]);
      for_own_units<Norm>(p.hidden, [&](int unit) {
        const Real normal = normalize(link[unit], of_link[0].mean, of_link[0].scale);
        second_stage(unit, normal * step.weight(kGainC, unit) + step.weight(kShiftC, unit));
        if (step.has_record()) step.save(p.record.link, unit, normal);
      });
    }
  }

  FUSED_DEVICE void run_link() {
    for_own_units<Norm>(p.hidden, [&](int unit) {
      second_stage(unit, step.inner_product()[unit] + step.weight(kBiasHh, kFirstGates * p.hidden + unit));
    });
  }

 private:
  // A unit's W_ih x or W_hh h, with its bias. All are loaded before any is used, so the loads travel
  // together.
  template <class Stored, int Count>
  struct Terms {
    Stored products[Count] = {};
    T biases[Count];
  };

  FUSED_DEVICE Real load_product(int index) const {
    return p.zero_product || step.site.reset ? Real(0) : step.product()[index];
  }

  FUSED_DEVICE Terms<T, kGates> load_a(int unit) const {
    Terms<T, kGates> terms;
    step.load_input_products(terms.products, step.columns(unit));
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) terms.biases[g] = step.stored_weight(kBiasIh, g * p.hidden + unit);
    return terms;
  }

  FUSED_DEVICE Terms<Real, kFirstGates> load_e(int unit) const {
    Terms<Real, kFirstGates> terms;
    FUSED_UNROLL
    for (int g = 0; g < kFirstGates; ++g) {
      terms.products[g] = load_product(g * p.hidden + unit);
      terms.biases[g] = step.stored_weight(kBiasHh, g * p.hidden + unit);
    }
    return terms;
  }

  // Makes a or e. With `saves`, layer norm's results go to the record.
  template <class Stored, int Count>
  FUSED_DEVICE void combine(const Terms<Stored, Count>& terms, Scale which, int unit, bool saves,
                            Real* sums) const {
    FUSED_UNROLL
    for (int g = 0; g < Count; ++g) sums[g] = widen(terms.products[g]);
    if constexpr (Norm) {
      const Weight gain = which == kScaleA ? kGainIh : kGainHh;
      const int64_t field = which == kScaleA ? p.record.normal_a : p.record.normal_e;
      Real gains[Count];
      FUSED_UNROLL
      for (int g = 0; g < Count; ++g) gains[g] = step.weight(gain, g * p.hidden + unit);
      FUSED_UNROLL
      for (int g = 0; g < Count; ++g) {
        const Real normal = normalize(sums[g], moments[which].mean, moments[which].scale);
        if (saves) step.save(field, g * p.hidden + unit, normal);
        sums[g] = normal * gains[g];
      }
    }
    FUSED_UNROLL
    for (int g = 0; g < Count; ++g) sums[g] += widen(terms.biases[g]);
  }

  FUSED_DEVICE void save_scale(Scale which, const Moments<Real>& found) const {
    if (thread_index() == 0 && step.has_record())
      step.template save<Real>(p.record.scales, which, found.scale);
  }

  // With a projection h has other units than the cell, which therefore does not read it.
  FUSED_DEVICE Real load_h(int unit) const { return p.projection ? Real(0) : step.carried_h()[unit]; }

  FUSED_DEVICE void first_stage(int unit) const {
    Unit<Real> u{};
    const auto a = load_a(unit);
    const auto e = load_e(unit);
    const Real h = load_h(unit), c = Cell::traits.states > kC ? step.carried_c()[unit] : Real(0);
    step.template load_peepholes<Cell>(u, unit);
    combine(a, kScaleA, unit, step.has_record(), u.a);
    combine(e, kScaleE, unit, step.has_record(), u.e);
    u.h = step.entering(h);
    u.c = step.entering(c);
    Cell::first(u);

    if (step.has_record()) step.template save_first_stage<Cell>(u, step.columns(unit));
    if constexpr (Cell::traits.states > kC) step.advance_c(unit, c, u.next_c);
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
    const auto a = load_a(unit);
    FUSED_UNROLL
    for (int i = 0; i < kFirstKept; ++i) u.kept[i] = step.scratch()[i * p.hidden + unit];
    const Real h = load_h(unit);
    combine(a, kScaleA, unit, false, u.a);
    u.h = step.entering(h);
    u.linked = linked;
    Cell::second(u);
    if (step.has_record()) step.template save_kept<kFirstKept, kKept>(u, step.columns(unit));
    emit(unit, h, u.next_h);
  }

  FUSED_DEVICE void emit(int unit, Real carried, Real next_h) const {
    if (p.projection) {
      to_inner_product(p.record.unprojected, unit, next_h);
    } else {
      step.advance_h(unit, carried, next_h);
    }
  }

  FUSED_DEVICE void to_inner_product(int64_t field, int unit, Real value) const {
    step.inner_operand()[unit] = narrow<T>(value);
    if (step.has_record()) step.save_operand(field, unit, value);
  }

  const ForwardParams& p;
  const ForwardStep<T> step;
  Moments<Real> moments[2];  // of a and e
};

template <class Cell, class T, bool Norm>
FUSED_KERNEL(kMaxRowThreads, 1)
void cell_forward(FUSED_PARAMS(ForwardParams) p) {
  RowForward<Cell, T, Norm>(p).run_cell();
}

template <class Cell, class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void link_forward(FUSED_PARAMS(ForwardParams) p) {
  RowForward<Cell, T, false>(p).run_link();
}

template <class T>
FUSED_KERNEL(kMaxRowThreads, 1)
void projection_forward(FUSED_PARAMS(ForwardParams) p) {
  const ForwardStep<T> step(p, block_y(), site_of_block(p));
  for_own_units<false>(
      p.outputs, [&](int unit) { step.advance_h(unit, step.carried_h()[unit], step.inner_product()[unit]); });
}

}  // namespace fused_rnn::cuda
