// The lane-local half of the tile kernel. `load` only issues loads, so that they travel while the operand
// arrives and is multiplied; `finish` uses them.
#pragma once

#include "cuda/kernels/backward_step.h"
#include "cuda/kernels/forward_step.h"
#include "cuda/kernels/tile_exchange.h"

namespace fused_rnn::cuda {

// How many steps ahead a token's data is called into L2.
constexpr int kPrefetchSteps = 3;

// One unit of one row, counted in the layer and in the member's tile.
struct Item {
  int row, unit, tile_row, tile_unit;
};

template <class Cell, class T>
struct TileForward {
  using Params = ForwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::forward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = 1, kStepSign = 1;

  struct Loaded {
    Site site;
    T a[kGates];
    float h, c;
  };

  const Params& p;
  int direction;

  FUSED_DEVICE float* biases() const {
    return reinterpret_cast<float*>(shared_memory() + p.tiling.biases_at);
  }

  FUSED_DEVICE void prepare(int member) const {
    const ForwardStep<T> step(p, direction, Site{});
    FUSED_NO_UNROLL
    for (int at = thread_index(); at < 2 * kGates * p.tiling.units(); at += kTileThreads) {
      const int line = at >> p.tiling.unit_bits, unit = (member - line) * p.tiling.units() + at;
      const Weight bias = line < kGates ? kBiasIh : kBiasHh;
      if (unit < p.hidden) biases()[at] = step.weight(bias, line % kGates * p.hidden + unit);
    }
  }

  FUSED_DEVICE Loaded load(int64_t at_step, const Item& item) const {
    const ForwardStep<T> step(p, direction, site_of_step(p.timeline, direction, at_step, item.row));
    Loaded loaded{.site = step.site, .h = step.carried_h()[item.unit]};
    if constexpr (Cell::traits.has_c) loaded.c = step.carried_c()[item.unit];
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) loaded.a[g] = step.input_product(g * p.hidden + item.unit);
    return loaded;
  }

  FUSED_DEVICE void prefetch_step(int64_t at_step, const Item& item) const {
    const Site site = site_of_step(p.timeline, direction, at_step, item.row);
    const TokenRows& a = p.tracks[direction].a;
    if (!site.exists || !a.holds(site.token)) return;
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) prefetch(a.at<T>(site.token) + g * p.hidden + item.unit);
  }

  FUSED_DEVICE void finish(int64_t, const Item& item, const Loaded& loaded, const float (&products)[kGates],
                           const Outbox<T>& outbox) const {
    const ForwardStep<T> step(p, direction, loaded.site);
    Unit<float> u{};
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) {
      u.a[g] = widen(loaded.a[g]) + biases()[g * p.tiling.units() + item.tile_unit];
      u.e[g] = step.entering(products[g]) + biases()[(kGates + g) * p.tiling.units() + item.tile_unit];
    }
    u.h = step.entering(loaded.h);
    u.c = step.entering(loaded.c);
    Cell::first(u);
    outbox.at(item.tile_row, 0, item.tile_unit) = step.advance_h(item.unit, loaded.h, u.next_h);
    if constexpr (Cell::traits.has_c) step.advance_c(item.unit, loaded.c, u.next_c);
    step.template save_kept<0, Cell::traits.kept>(u, item.unit);
  }
};

template <class Cell, class T>
struct TileBackward {
  using Params = BackwardParams;
  using Storage = T;
  static constexpr Pass kPass = Pass::backward;
  static constexpr int kGates = Cell::traits.gates, kOperandPanels = kGates, kStepSign = -1;

  struct Loaded {
    Site site;
    bool flows;
    Saved<Cell, T> saved;
    Arrived<T> d_h, d_c;
  };

  const Params& p;
  int direction;

  FUSED_DEVICE void prepare(int) const {}

  FUSED_DEVICE Loaded load(int64_t at_step, const Item& item) const {
    const BackwardStep<T> step(p, direction, site_of_step(p.timeline, direction, at_step, item.row));
    Loaded loaded{.site = step.site,
                  .flows = product_flows(p.timeline, direction, at_step, item.row),
                  .saved = step.template load_saved<Cell>(item.unit),
                  .d_h = step.load_d_h(item.unit)};
    if constexpr (Cell::traits.has_c) loaded.d_c = step.load_d_c(item.unit);
    return loaded;
  }

  FUSED_DEVICE void prefetch_step(int64_t at_step, const Item& item) const {
    const BackwardStep<T> step(p, direction, site_of_step(p.timeline, direction, at_step, item.row));
    if (!step.site.exists || !step.track.records.holds(step.site.token)) return;
    FUSED_UNROLL
    for (int i = 0; i < Cell::traits.kept; ++i)
      prefetch(step.record(p.record.kept) + i * p.hidden + item.unit);
    if constexpr (Cell::traits.reads_h) prefetch(step.record(p.record.h) + item.unit);
    if constexpr (Cell::traits.has_c) prefetch(step.template record<float>(p.record.c) + item.unit);
    if (step.track.d_output) prefetch(step.site.template in<T>(step.track.d_output, item.unit));
  }

  FUSED_DEVICE void finish(int64_t at_step, const Item& item, const Loaded& loaded, const float (&product)[1],
                           const Outbox<T>& outbox) const {
    const BackwardStep<T> step(p, direction, loaded.site);
    const Routed<float> d_h = step.route_h(item.unit, loaded.d_h, loaded.flows, product[0]);
    const Routed<float> d_c = Cell::traits.has_c ? step.route_c(item.unit, loaded.d_c) : Routed<float>{};
    if (at_step < 0) {
      step.store_initial(step.track.d_h0, item.unit, d_h.past_cell);
      if constexpr (Cell::traits.has_c) step.store_initial(step.track.d_c0, item.unit, d_c.past_cell);
      return;
    }
    Unit<float> u{}, d{};
    loaded.saved.fill(u);
    d.next_h = d_h.to_cell;
    d.next_c = d_c.to_cell;
    Cell::first_backward(u, d);
    FUSED_UNROLL
    for (int g = 0; g < kGates; ++g) {
      outbox.at(item.tile_row, g, item.tile_unit) =
          step.store_gate(g * p.hidden + item.unit, d.a[g], d.e[g], Cell::traits.separate_e);
    }
    step.carried_h()[item.unit] = step.leaving(d_h.past_cell, d.h);
    if constexpr (Cell::traits.has_c) step.carried_c()[item.unit] = step.leaving(d_c.past_cell, d.c);
  }
};

}  // namespace fused_rnn::cuda
