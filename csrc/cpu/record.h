// What the forward pass saves for each token and direction. Records lie in TokenOrder's order and hold all
// that their step's backward pass needs, so neither pass depends on the other's plan.
#pragma once

#include "cells/cells.h"

namespace fused_rnn::cpu {

// Offsets in reals. A field that the layer lacks is empty.
struct Record {
  int64_t h, c;         // the state that entered the step
  int64_t kept;         // the cell's own values
  int64_t link;         // a product link as the cell gave it, or a normalize link's normal
  int64_t unprojected;  // next_h before the projection
  int64_t normal_a, normal_e;
  int64_t scales;  // of the norms of a, e and the link
  int64_t size = 0;

  static constexpr int64_t kScalesSize = 16;  // keeps records as aligned as their other fields are

  Record(const Spec& spec, const CellTraits& traits) {
    const auto field = [&](bool present, int64_t width) {
      const int64_t offset = size;
      if (present) size += width;
      return offset;
    };
    const int64_t hidden = spec.hidden_size;
    h = field(true, spec.output_size);
    c = field(traits.has_c, hidden);
    kept = field(true, traits.kept * hidden);
    link = field(traits.link != Link::none, hidden);
    unprojected = field(spec.projection, hidden);
    normal_a = field(spec.layer_norm, traits.gates * hidden);
    normal_e = field(spec.layer_norm, traits.gates * hidden);
    scales = field(spec.layer_norm, kScalesSize);
  }
};

inline int64_t record_bytes(const Spec& spec) {
  return Record(spec, traits_of(spec)).size * size_of(real_of(spec.dtype));
}

}  // namespace fused_rnn::cpu
