// Runs a cell's stages over rows of units: loads what core/stage.h says that each reads, stores what it
// writes.
#pragma once

#include "cells/cells.h"
#include "cpu/kernels.h"
#include "cpu/simd/activation.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

// One vector of units in one row.
template <class Real, class Count>
struct Place {
  using V = Vec<Real>;
  int64_t row, unit;
  Count count;

  FUSED_INLINE V get(const Block& block, int gate = 0) const {
    return load<Real>(block.at(row, gate), unit, count);
  }
  FUSED_INLINE void put(const Block& block, V value, int gate = 0) const {
    store<Real>(block.at(row, gate), unit, value, count);
  }
  FUSED_INLINE void get_gates(V* values, const Block& block, int end) const {
    FUSED_UNROLL
    for (int gate = 0; gate < end; ++gate) values[gate] = get(block, gate);
  }
  FUSED_INLINE void put_gates(const Block& block, const V* values, int begin, int end) const {
    FUSED_UNROLL
    for (int gate = begin; gate < end; ++gate) put(block, values[gate], gate);
  }
  FUSED_INLINE void sum_gates(const Block& sums, const V* values, int end) const {
    FUSED_UNROLL
    for (int gate = 0; gate < end; ++gate) add_to<Real>(sums.at(0, gate), unit, values[gate]);
  }
};

template <class Real, int RowStep = 1, class Visitor>
FUSED_INLINE void for_places(int64_t rows, int64_t units, Visitor visit) {
  for (int64_t row = 0; row < rows; row += RowStep) {
    for_vectors<kLanes<Real>>(units, [&](int64_t unit, auto count) FUSED_LAMBDA {
      visit(Place<Real, decltype(count)>{row, unit, count});
    });
  }
}

// The Stages are copied, so that stores through their pointers cannot be taken to change them.
template <class Real, class Cell>
struct CellStages {
  using Lanes = Unit<Vec<Real>>;
  static constexpr CellTraits traits = Cell::traits;
  static constexpr bool linked = traits.link != Link::none;

  template <class Place>
  static FUSED_INLINE Lanes entering(const Place& at, const Stage& stage, int kept) {
    Lanes u{};
    if (traits.reads_h) u.h = at.get(stage.h);
    if (traits.states > kC) u.c = at.get(stage.c);
    if (traits.has_peephole) at.get_gates(u.peephole, stage.peephole, 3);
    at.get_gates(u.kept, stage.kept, kept);
    return u;
  }

  FUSED_INTERLEAVE static void first(const Stage& given, int64_t rows, int64_t units) {
    const Stage stage = given;
    for_places<Real>(rows, units, [&](auto at) FUSED_LAMBDA {
      Lanes u = entering(at, stage, 0);
      at.get_gates(u.a, stage.a, traits.first_gates);
      at.get_gates(u.e, stage.e, traits.first_gates);
      Cell::first(u);
      at.put(linked ? stage.link : stage.next_h, linked ? u.link : u.next_h);
      if (traits.states > kC) at.put(stage.next_c, u.next_c);
      if (stage.kept) at.put_gates(stage.kept, u.kept, 0, traits.first_kept);
    });
  }

  static void second(const Stage& given, int64_t rows, int64_t units) {
    const Stage stage = given;
    for_places<Real>(rows, units, [&](auto at) FUSED_LAMBDA {
      Lanes u = entering(at, stage, traits.first_kept);
      at.get_gates(u.a, stage.a, traits.gates);
      u.linked = at.get(stage.link);
      Cell::second(u);
      at.put(stage.next_h, u.next_h);
      at.put_gates(stage.kept, u.kept, traits.first_kept, traits.kept);
    });
  }

  static void second_backward(const Stage& given, const Stage& given_adjoint, int64_t rows, int64_t units) {
    const Stage stage = given, adjoint = given_adjoint;
    for_places<Real>(rows, units, [&](auto at) FUSED_LAMBDA {
      Lanes d{};
      d.next_h = at.get(adjoint.next_h);
      Cell::second_backward(entering(at, stage, traits.kept), d);
      at.put(adjoint.link, d.linked);
    });
  }

  // Returns the adjoints.
  template <class Place>
  static FUSED_INLINE Lanes first_backward_at(const Place& at, const Stage& stage, const Stage& adjoint) {
    Lanes d{};
    d.next_h = at.get(adjoint.next_h);
    if (traits.states > kC) d.next_c = at.get(adjoint.next_c);
    if (linked) d.link = at.get(adjoint.link);
    Cell::first_backward(entering(at, stage, traits.kept), d);
    // A product link's gate has been stored already, and other threads may be reading it.
    at.put_gates(adjoint.a, d.a, 0, traits.first_gates);
    if (traits.separate_e) at.put_gates(adjoint.e, d.e, 0, traits.gates);
    if (traits.reads_h) at.put(adjoint.h, d.h);
    if (traits.states > kC) at.put(adjoint.c, d.c);
    return d;
  }

  // A few rows are summed among themselves first, which rounds less than one running sum.
  FUSED_INTERLEAVE static void first_backward(const Stage& given, const Stage& given_adjoint, int64_t rows,
                                              int64_t units) {
    constexpr int64_t together = 4;
    const Stage stage = given, adjoint = given_adjoint;
    for_places<Real, together>(rows, units, [&](auto at) FUSED_LAMBDA {
      Lanes sum{};
      for (auto next = at; next.row < lesser(at.row + together, rows); ++next.row) {
        const Lanes d = first_backward_at(next, stage, adjoint);
        FUSED_UNROLL
        for (int gate = 0; gate < traits.gates; ++gate) sum.a[gate] += d.a[gate], sum.e[gate] += d.e[gate];
        FUSED_UNROLL
        for (int gate = 0; gate < 3; ++gate) sum.peephole[gate] += d.peephole[gate];
      }
      at.sum_gates(adjoint.a_sum, sum.a, traits.gates);
      if (traits.separate_e) at.sum_gates(adjoint.e_sum, sum.e, traits.gates);
      if (traits.has_peephole) at.sum_gates(adjoint.peephole, sum.peephole, 3);
    });
  }
};

template <class Real>
StageKernels stages(const Spec& spec) {
  return visit_cell(spec, [](auto cell) -> StageKernels {
    using Stages = CellStages<Real, decltype(cell)>;
    if constexpr (Stages::linked) {
      return {Stages::first, Stages::second, Stages::first_backward, Stages::second_backward};
    } else {
      return {Stages::first, nullptr, Stages::first_backward, nullptr};
    }
  });
}

}  // namespace
}  // namespace fused_rnn::cpu
