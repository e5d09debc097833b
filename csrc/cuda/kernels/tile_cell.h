// The lane-local half of the tile kernel, in three parts so that no load is waited for on its own:
//   load_token   what no step of this pass writes
//   load_state   what the previous step wrote
//   finish       takes the product, runs the cell, and stores
#pragma once

#include "cuda/kernels/backward_step.h"
#include "cuda/kernels/forward_step.h"
#include "cuda/kernels/tile_exchange.h"
#include "cuda/kernels/tile_product.h"

namespace fused_rnn::cuda {

// A thread's hidden unit, in the layer and in the member's tile.
struct OwnUnit {
  int index, in_tile;
};

template <bool Persistent>
FUSED_DEVICE float load_carried(const float* from) {
  return Persistent ? *from : load_past_l1(from);
}

// Calls into L2 the token about three steps on. Eight neighbouring units share a sector of every field, so
// each of them asks for another field.
FUSED_DEVICE void prefetch_token(const TokenRows& rows, const Track& track, const Site& site,
                                 int rows_per_step, bool earlier, int field_offset) {
  const int token = site.token + (earlier ? -3 : 3) * rows_per_step;
  if (unsigned(token) < unsigned(track.tokens)) prefetch(rows.at<char>(token) + field_offset);
}

template <class Cell, class T>
class TileForward {
 public:
  using Params = ForwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::forward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = 1;

  struct Loaded {
    Fate fate;
    T a[kGates];
    float h, c;
  };

  // The biases are ready after a barrier.
  FUSED_DEVICE TileForward(const Params& params, int direction, OwnUnit unit)
      : p(params),
        direction_(direction),
        unit_(unit.index),
        biases_(shared_memory<Sums<kGates>>(p.tiling.biases_at + unit.in_tile * int(sizeof(Sums<kGates>)))) {
    const int which = thread_index() >> p.tiling.unit_bits;
    if (which > 1 || unit.index >= p.hidden) return;
    const ForwardStep<T> step(p, direction, Site{});
    Sums<kGates> bias{};
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g)
      bias.of[g] = step.weight(which ? kBiasHh : kBiasIh, g * p.hidden + unit.index);
    biases_[which * p.tiling.units()] = bias;
  }

  FUSED_DEVICE void enter_step(int i) { moment_ = moment_of_step(p, direction_, p.step + i); }

  FUSED_DEVICE Loaded load_token(int row) const {
    Loaded loaded{.fate = fate_of(p.timeline, direction_ == 1, moment_, row)};
    const auto step = step_at(row, loaded.fate);
    step.load_input_products(loaded.a, unit_);
    const int field = (unsigned(unit_) % kGates * p.hidden + unit_) * sizeof(T);
    prefetch_token(step.track.a, step.track, step.site, moment_.rows, direction_ == 1, field);
    return loaded;
  }

  template <bool Persistent>
  FUSED_DEVICE void load_state(int row, Loaded& loaded) const {
    const auto step = step_at(row, loaded.fate);
    loaded.h = load_carried<Persistent>(step.carried_h() + unit_);
    if constexpr (Cell::traits.states > kC) loaded.c = load_carried<Persistent>(step.carried_c() + unit_);
  }

  FUSED_DEVICE void finish(int row, const Loaded& loaded, const Sums<kGates>& products, T* operand,
                           int) const {
    const auto step = step_at(row, loaded.fate);
    const Sums<kGates> bias_a = biases_[0], bias_e = biases_[p.tiling.units()];
    Unit<float> u{};
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) {
      u.a[g] = widen(loaded.a[g]) + bias_a.of[g];
      u.e[g] = step.entering(products.of[g]) + bias_e.of[g];
    }
    u.h = step.entering(loaded.h);
    u.c = step.entering(loaded.c);
    Cell::first(u);
    step.advance_h(unit_, loaded.h, u.next_h, *operand);
    if constexpr (Cell::traits.states > kC) step.advance_c(unit_, loaded.c, u.next_c);
    if (step.has_record()) step.template save_first_stage<Cell>(u, unit_);
  }

 private:
  FUSED_DEVICE ForwardStep<T> step_at(int row, Fate fate) const {
    return {p, direction_, {moment_, row, fate}};
  }

  const Params& p;
  const int direction_;
  const int unit_;
  Sums<kGates>* const biases_;  // the unit's b_ih, and `units` further on its b_hh
  Moment moment_;
};

template <class Cell, class T>
class TileBackward {
 public:
  using Params = BackwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::backward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = kGates;

  struct Loaded {
    Fate fate;
    bool flows;
    Saved<Cell, T> saved;
    T d_output;
    float d_h, d_c;
  };

  FUSED_DEVICE TileBackward(const Params& params, int direction, OwnUnit unit)
      : p(params),
        direction_(direction),
        unit_(unit.index),
        moment_(moment_of_step(p, direction, p.step + 1)) {}

  FUSED_DEVICE void enter_step(int i) {
    later_ = moment_;
    moment_ = moment_of_step(p, direction_, p.step - i);
  }

  FUSED_DEVICE Loaded load_token(int row) const {
    const Fate fate = fate_of(p.timeline, direction_ == 1, moment_, row);
    const auto step = step_at(row, fate);
    const Loaded loaded{.fate = fate,
                        .flows = product_flows(p.timeline, direction_, later_, row),
                        .saved = step.template load_saved<Cell>(unit_),
                        .d_output = step.load_d_output(unit_)};
    const int slot = unit_ & 7;
    const int field = slot < Cell::traits.kept
                          ? int(p.record.kept) + (slot * p.hidden + unit_) * int(sizeof(T))
                      : Cell::traits.states > kC ? int(p.record.states[kC]) + unit_ * int(sizeof(float))
                                                 : int(p.record.states[kH]) + unit_ * int(sizeof(T));
    prefetch_token(step.track.records, step.track, step.site, moment_.rows, direction_ == 0, field);
    return loaded;
  }

  template <bool Persistent>
  FUSED_DEVICE void load_state(int row, Loaded& loaded) const {
    const auto step = step_at(row, loaded.fate);
    loaded.d_h = load_carried<Persistent>(step.carried_h() + unit_);
    if constexpr (Cell::traits.states > kC) loaded.d_c = load_carried<Persistent>(step.carried_c() + unit_);
  }

  FUSED_DEVICE void finish(int row, const Loaded& loaded, const Sums<1>& product, T* operand,
                           int panel_stride) const {
    const auto step = step_at(row, loaded.fate);
    const Routed<float> d_h = step.route_h(unit_, loaded.d_h, loaded.d_output, loaded.flows, product.of[0]);
    const Routed<float> d_c = Cell::traits.states > kC ? step.route_c(unit_, loaded.d_c) : Routed<float>{};
    if (moment_.rows == 0) {  // step -1
      step.store_initial(step.track.d_h0, unit_, d_h.past_cell);
      if constexpr (Cell::traits.states > kC) step.store_initial(step.track.d_c0, unit_, d_c.past_cell);
      return;
    }
    Unit<float> u{}, d{};
    loaded.saved.fill(u);
    d.next_h = d_h.to_cell;
    d.next_c = d_c.to_cell;
    Cell::first_backward(u, d);
    step.template store_gates<kGates, Cell::traits.separate_e>(unit_, d.a, d.e, operand, panel_stride);
    step.carried_h()[unit_] = step.leaving(d_h.past_cell, d.h);
    if constexpr (Cell::traits.states > kC) step.carried_c()[unit_] = step.leaving(d_c.past_cell, d.c);
  }

 private:
  FUSED_DEVICE BackwardStep<T> step_at(int row, Fate fate) const {
    return {p, direction_, {moment_, row, fate}};
  }

  const Params& p;
  const int direction_, unit_;
  Moment moment_, later_;
};

}  // namespace fused_rnn::cuda
