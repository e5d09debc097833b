// What the forward pass saves for one token of one direction. Every schedule reads and writes this layout,
// so the two passes may be planned apart. Free of CUDA and torch: the fake kernel needs the size too.
#pragma once

#include "cells/cells.h"

namespace fused_rnn::cuda {

// cuBLAS and the vector loads want rows that start on this many bytes.
constexpr int64_t kAlignment = 16;

// Byte offsets. Fields are in the layer's dtype unless they say reals; those a layer lacks take no room.
struct RecordLayout {
  int64_t h;                   // (P) as it enters the step, before recurrent dropout
  int64_t c;                   // (H) reals, as it enters the step
  int64_t kept;                // (kept, H)
  int64_t link;                // (H) a product's operand, or the normalised link
  int64_t unprojected;         // (H)
  int64_t normal_a, normal_e;  // (G, H) layer norm's results, before the gain
  int64_t scales;              // reals: layer norm's scale of a, e and the link
  int64_t bytes;
};

enum Scale : int { kScaleA, kScaleE, kScaleLink, kScaleCount };

inline RecordLayout record_layout(const Spec& spec) {
  const CellTraits traits = traits_of(spec);
  const int64_t element = size_of(spec.dtype), real = size_of(real_of(spec.dtype));
  const int64_t hidden = spec.hidden_size;
  RecordLayout layout{};
  const auto field = [&](bool present, int64_t bytes) {
    const int64_t offset = layout.bytes;
    if (present) layout.bytes += round_up(bytes, kAlignment);
    return offset;
  };
  layout.h = field(true, spec.output_size * element);
  layout.c = field(traits.has_c, hidden * real);
  layout.kept = field(true, traits.kept * hidden * element);
  layout.link = field(traits.link != Link::none, hidden * element);
  layout.unprojected = field(spec.projection, hidden * element);
  layout.normal_a = field(spec.layer_norm, traits.gates * hidden * element);
  layout.normal_e = field(spec.layer_norm, traits.gates * hidden * element);
  layout.scales = field(spec.layer_norm, kScaleCount * real);
  return layout;
}

inline int64_t record_bytes(const Spec& spec) { return record_layout(spec).bytes; }

}  // namespace fused_rnn::cuda
