// The only list of cells. Schedules reach a cell through visit_cell and never name one.
#pragma once

#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "core/problem.h"

namespace fused_rnn {

// Returns visit(Cell{}) for the cell that `spec` describes.
template <class Visitor>
inline __attribute__((always_inline)) auto visit_cell(const Spec& spec, Visitor&& visit) {
  switch (spec.cell) {
    case CellKind::rnn_tanh:
      return visit(Rnn<false>{});
    case CellKind::rnn_relu:
      return visit(Rnn<true>{});
    case CellKind::gru:
      return visit(Gru<true>{});
    case CellKind::gru_reset_before:
      return visit(Gru<false>{});
    case CellKind::lstm:
      break;
  }
  if (spec.layer_norm) return spec.peephole ? visit(Lstm<true, true>{}) : visit(Lstm<false, true>{});
  return spec.peephole ? visit(Lstm<true, false>{}) : visit(Lstm<false, false>{});
}

inline CellTraits traits_of(const Spec& spec) {
  return visit_cell(spec, [](auto cell) { return decltype(cell)::traits; });
}

// The reals in one row of a checkpoint: h, then c.
inline int64_t checkpoint_width(const Spec& spec, const CellTraits& traits) {
  return spec.output_size + (traits.has_c ? spec.hidden_size : 0);
}

struct WeightShape {
  int64_t rows, columns;  // a vector has one row; an absent weight has none
  bool is_matrix = false;
  int64_t size() const { return rows * columns; }
};

inline WeightShape weight_shape(const Spec& spec, const CellTraits& traits, int weight) {
  const int64_t hidden = spec.hidden_size, gates = traits.gates * hidden;
  switch (weight) {
    case kWeightIh:
      return {gates, spec.input_size, true};
    case kWeightHh:
      return {gates, spec.output_size, true};
    case kBiasIh:
    case kBiasHh:
      return {spec.bias, gates};
    case kWeightHr:
      return {spec.projection ? spec.output_size : 0, hidden, true};
    case kPeephole:
      return {spec.peephole, 3 * hidden};
    case kGainIh:
    case kGainHh:
      return {spec.layer_norm, gates};
    default:
      return {traits.link == Link::normalize, hidden};
  }
}

}  // namespace fused_rnn
