// The lane-local half of the tile kernel, in parts, so that only `run` lies between a product and the next:
//   load     what no step of this pass writes, a row ahead of its use
//   run      takes the product and runs the cell
//   store    what the next step does not need
//   finish   turns the state that the pass ends with into its result
#pragma once

#include "cuda/kernels/backward_step.h"
#include "cuda/kernels/coarse.h"
#include "cuda/kernels/forward_step.h"
#include "cuda/kernels/tile_product.h"
#include "cuda/kernels/tile_walk.h"

namespace fused_rnn::cuda {

// A unit's carried state, or its adjoint.
struct Carried {
  float h, c;
};

template <class Cell, class T, bool Plain>
class TileForward {
 public:
  using Params = ForwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::forward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = 1;
  static constexpr bool kPlain = Plain, kHasC = Cell::traits.states > kC;

  struct Loaded {
    T a[kGates];
  };
  struct Outcome {
    Unit<float> u;
    Carried state;
    T operand[kOperandPanels];
  };

  FUSED_DEVICE TileForward(const Params& params, const Seat& seat)
      : p(params),
        direction_(seat.direction),
        unit_(seat.unit),
        own_(p, p.tracks[direction_], unit_),
        // Eight neighbouring units share a sector of every gate, so each of them asks for another gate.
        prefetched_(p.tracks[direction_].a, unsigned(unit_) % kGates * p.hidden + unit_) {
    if constexpr (Plain)
      pin(own_.a, own_.output, own_.record.h, own_.record.kept, own_.record.c, prefetched_);
    const auto step = step_at({});
    FUSED_UNROLL
    for (int g = 0; g < kGates && unit_ < p.hidden; ++g) {
      bias_a_[g] = step.weight(kBiasIh, g * p.hidden + unit_);
      bias_e_[g] = step.weight(kBiasHh, g * p.hidden + unit_);
      if constexpr (!Cell::traits.separate_e) bias_a_[g] += bias_e_[g];  // the cell sees only a + e
    }
  }

  template <class Walk>
  FUSED_DEVICE void load(const Walk& walk, Loaded& loaded) const {
    step_at(walk.site()).load_input_products(loaded.a, own_);
    if (const Site ahead = walk.ahead(); ahead.exists) prefetch(prefetched_.at(ahead));
  }

  template <class Walk>
  FUSED_DEVICE Outcome run(const Walk& walk, const Loaded& loaded, Carried state,
                           const Sums<kGates>& products) const {
    const auto step = step_at(walk.site());
    Outcome outcome{};
    Unit<float>& u = outcome.u;
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) {
      u.a[g] = widen(loaded.a[g]) + bias_a_[g];
      u.e[g] = step.entering(products.of[g]);
      if constexpr (Cell::traits.separate_e) u.e[g] += bias_e_[g];
    }
    u.h = step.entering(state.h);
    u.c = step.entering(state.c);
    auto lanes = as_lanes<LaneOf<T>>(u);
    Cell::first(lanes);
    u = as_lanes<float>(lanes);
    outcome.state.h = step.leaving(false, unit_, state.h, u.next_h);
    if constexpr (kHasC) outcome.state.c = step.leaving(true, unit_, state.c, u.next_c);
    outcome.operand[0] = step.operand_of(outcome.state.h, unit_);
    return outcome;
  }

  FUSED_DEVICE void store(Site site, const Outcome& outcome) const {
    site.exists |= Plain;
    const auto step = step_at(site);
    step.store_output(own_, outcome.state.h);
    if (!step.has_record()) return;
    step.save_h(own_, outcome.u.h);
    step.template save_first_stage<Cell>(outcome.u, own_);
  }

  FUSED_DEVICE bool ends_pass() const { return p.step + p.steps == p.timeline.sequence.steps; }

  FUSED_DEVICE void finish(int row, Carried state) const {
    const auto step = step_at({{}, row, Fate::skipped});
    step.store_final(false, unit_, state.h);
    if constexpr (kHasC) step.store_final(true, unit_, state.c);
  }

 private:
  FUSED_DEVICE ForwardStep<T, Plain> step_at(const Site& site) const { return {p, direction_, site}; }

  const Params& p;
  const int direction_, unit_;
  ForwardColumns<T> own_;
  Column<T> prefetched_;
  float bias_a_[kGates], bias_e_[kGates];
};

template <class Cell, class T, bool Plain>
class TileBackward {
 public:
  using Params = BackwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::backward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = kGates;
  static constexpr bool kPlain = Plain, kHasC = Cell::traits.states > kC;

  struct Loaded {
    Saved<Cell, T> saved;
    T d_output;
  };
  struct Outcome {
    GateAdjoints<T, kGates, Cell::traits.separate_e> gates;
    Carried state;
    T operand[kOperandPanels];
  };

  FUSED_DEVICE TileBackward(const Params& params, const Seat& seat)
      : p(params),
        direction_(seat.direction),
        unit_(seat.unit),
        own_(p, p.tracks[direction_], unit_),
        prefetched_(own_.record.h) {
    // Packed views have no step stride, and go without.
    const int64_t ahead =
        (direction_ == 1 ? kStepsAhead : -kStepsAhead) * p.tracks[direction_].d_output.step_stride;
    d_output_ahead_ = pinned(ahead == int(ahead) ? int(ahead) : 0);
    // Eight neighbouring units share a sector of every field, so each of them asks for another field.
    if (const int slot = unit_ & 7; slot < Cell::traits.kept) {
      prefetched_ = {p.tracks[direction_].records, slot * p.hidden + unit_, p.record.kept};
    } else if (kHasC) {
      prefetched_.rows = own_.record.c.rows;
    }
    if constexpr (Plain) {
      pin(own_.d_a, own_.d_e, own_.record.h, own_.record.kept, own_.record.c, prefetched_);
      own_.d_output = pinned_global(own_.d_output);
    }
  }

  template <class Walk>
  FUSED_DEVICE void load(const Walk& walk, Loaded& loaded) const {
    const auto step = step_at(walk.site());
    const Site ahead = walk.ahead();
    loaded.d_output = T{};
    if (!step.site.exists) return;
    loaded.saved = step.template load_saved<Cell>(own_);
    if (ahead.exists) prefetch(prefetched_.at(ahead));
    const T* d_output = step.d_output(own_);
    loaded.d_output = *d_output;
    if (ahead.exists) prefetch(d_output + d_output_ahead_);
  }

  template <class Walk>
  FUSED_DEVICE Outcome run(const Walk& walk, const Loaded& loaded, Carried state,
                           const Sums<1>& product) const {
    const auto step = step_at(walk.site());
    const Routed<float> d_h = step.route_h(unit_, state.h, loaded.d_output, walk.ran_before(), product.of[0]);
    const Routed<float> d_c = kHasC ? step.route_c(unit_, state.c) : Routed<float>{};
    Outcome outcome{};
    Unit<float> u{}, d{};
    loaded.saved.fill(u);
    d.next_h = d_h.to_cell;
    d.next_c = d_c.to_cell;
    auto lanes = as_lanes<LaneOf<T>>(d);
    Cell::first_backward(as_lanes<LaneOf<T>>(u), lanes);
    d = as_lanes<float>(lanes);
    outcome.gates = step.template narrow_gates<kGates, Cell::traits.separate_e>(d.a, d.e);
    step.store_operand(outcome.gates, outcome.operand, 1);
    outcome.state = {step.leaving(d_h.past_cell, d.h), step.leaving(d_c.past_cell, d.c)};
    // A plain site counts as active even at step -1, where there is no cell to go through.
    if (Plain && !step.site.exists) outcome.state = {d_h.to_cell, d_c.to_cell};
    return outcome;
  }

  FUSED_DEVICE void store(const Site& site, const Outcome& outcome) const {
    step_at(site).store_gates(outcome.gates, own_);
  }

  FUSED_DEVICE bool ends_pass() const { return p.step - p.steps < -1; }

  FUSED_DEVICE void finish(int row, Carried state) const {
    const auto step = step_at({{}, row, Fate::skipped});
    step.store_initial(step.track.d_h0, unit_, state.h);
    if constexpr (kHasC) step.store_initial(step.track.d_c0, unit_, state.c);
  }

 private:
  FUSED_DEVICE BackwardStep<T, Plain> step_at(const Site& site) const { return {p, direction_, site}; }

  const Params& p;
  const int direction_, unit_;
  BackwardColumns<T> own_;
  Column<T> prefetched_;
  int d_output_ahead_;
};

}  // namespace fused_rnn::cuda
