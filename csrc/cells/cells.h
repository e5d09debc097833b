// The one table of cells. Python, both validators and both backends read it.
#pragma once

#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "core/problem.h"

namespace fused_rnn {

// Variants are the cell's maths, with its gates and states in their traits. A layer gets the first that fits.
template <class... Variants>
struct CellRow {
  const char* name;
  const char* family;   // its class in Python
  int64_t options = 0;  // those that it takes besides kBias
};

// Calls visit(number, row) for each cell. Exported programs store the numbers.
template <class Visitor>
FUSED_HOST_INLINE void for_cells(Visitor&& visit) {
  visit(0, CellRow<Rnn<false>>{"rnn_tanh", "RNN"});
  visit(1, CellRow<Rnn<true>>{"rnn_relu", "RNN"});
  visit(2, CellRow<Lstm<false, false>, Lstm<true, false>, Lstm<false, true>, Lstm<true, true>>{
               "lstm", "LSTM", kProjection | kPeepholes | kLayerNorm});
  visit(3, CellRow<Gru<true>>{"gru", "GRU", kLayerNorm});
  visit(4, CellRow<Gru<false>>{"gru_reset_before", "GRU"});
}

// Returns visit(Variant{}) for a valid `spec`.
template <class Visitor>
FUSED_HOST_INLINE auto visit_cell(const Spec& spec, Visitor&& visit) {
  decltype(visit(Rnn<false>{})) result{};
  const auto attempt = [&](auto variant) {
    constexpr CellTraits traits = decltype(variant)::traits;
    const bool fits = traits.has_peephole == spec.peephole && (traits.takes_norm || !spec.layer_norm);
    if (fits) result = visit(variant);
    return fits;
  };
  for_cells([&]<class... Variants>(int number, CellRow<Variants...>) {
    if (number == spec.cell) (void)(attempt(Variants{}) || ...);
  });
  return result;
}

inline CellTraits traits_of(const Spec& spec) {
  return visit_cell(spec, [](auto variant) { return decltype(variant)::traits; });
}

}  // namespace fused_rnn
