// The one table of weights: their names, their shapes, and the options that bring them.
#pragma once

#include "cells/cells.h"

namespace fused_rnn {

// The length of an axis: a multiple of I, P or H.
struct Extent {
  enum Size : int { inputs, outputs, hidden } size = hidden;
  int times = 1;  // 0 for one to each of the cell's gates

  int multiple(const CellTraits& traits) const { return times ? times : traits.gates; }
  int64_t length(const Spec& spec, const CellTraits& traits) const {
    return multiple(traits) * (size == inputs    ? spec.input_size
                               : size == outputs ? spec.output_size
                                                 : spec.hidden_size);
  }
};

struct WeightRow {
  const char* name;
  int64_t option;
  int axes;
  Extent extents[2];
  bool norms_link = false;  // only a cell whose link is normalised has it

  bool belongs_to(int64_t options, const CellTraits& traits) const {
    return !(option & ~options) && (!norms_link || traits.link == Link::normalize);
  }
};

constexpr Extent kGates{Extent::hidden, 0};
// In the order of `enum Weight`.
constexpr WeightRow kWeights[kWeightCount] = {
    {"weight_ih", 0, 2, {kGates, {Extent::inputs}}},
    {"weight_hh", 0, 2, {kGates, {Extent::outputs}}},
    {"bias_ih", kBias, 1, {kGates}},
    {"bias_hh", kBias, 1, {kGates}},
    {"weight_hr", kProjection, 2, {{Extent::outputs}, {Extent::hidden}}},
    {"weight_ch", kPeepholes, 1, {{Extent::hidden, 3}}},
    {"ln_gain_ih", kLayerNorm, 1, {kGates}},
    {"ln_gain_hh", kLayerNorm, 1, {kGates}},
    {"ln_gain_c", kLayerNorm, 1, {{Extent::hidden}}, true},
    {"ln_shift_c", kLayerNorm, 1, {{Extent::hidden}}, true},
};

struct WeightShape {
  int64_t rows, columns;  // a vector has one row; an absent weight has none
  bool is_matrix;
  int64_t size() const { return rows * columns; }
};

inline WeightShape weight_shape(const Spec& spec, const CellTraits& traits, int which) {
  const WeightRow& row = kWeights[which];
  const int64_t rows = row.axes == 2 ? row.extents[0].length(spec, traits) : 1;
  return {row.belongs_to(spec.options(), traits) ? rows : 0, row.extents[row.axes - 1].length(spec, traits),
          row.axes == 2};
}

}  // namespace fused_rnn
