// What the forward pass saves in each direction: a record for each token, or checkpoints. A record holds all
// that its step's backward pass needs, so neither pass depends on the other's plan.
#pragma once

#include "cells/cells.h"

namespace fused_rnn {

// How a backend stores a record: the sizes of two kinds of element, and what its fields are padded to.
struct RecordFormat {
  int64_t narrow, real, alignment, scales;
};
enum Scale : int { kScaleA, kScaleE, kScaleLink, kScaleCount };

// cuBLAS and the vector loads want rows that start on this many bytes.
constexpr int64_t kCudaAlignment = 16;
inline RecordFormat cuda_record(DType dtype) {
  return {size_of(dtype), size_of(real_of(dtype)), kCudaAlignment, kScaleCount};
}
// Sixteen scales keep records as aligned as their other fields are.
inline RecordFormat cpu_record(DType dtype) {
  return {size_of(real_of(dtype)), size_of(real_of(dtype)), 1, 16};
}
constexpr RecordFormat kCpuRecordInReals{1, 1, 1, 16};

// Offsets. A field that the layer lacks takes no room.
struct RecordLayout {
  int64_t states[kMostStates];  // as they enter the step, before recurrent dropout
  int64_t kept;                 // the cell's own values
  int64_t link;                 // a product link as the cell gave it, or a normalize link's normal
  int64_t unprojected;          // next_h before the projection
  int64_t normal_a, normal_e;   // layer norm's results, before the gain
  int64_t scales;               // its scales of a, e and the link
  int64_t size;
};

// Calls visit(offset, runs, elements in a run, bytes in an element) for each field.
template <class Visitor>
RecordLayout record_layout(const Spec& spec, const CellTraits& traits, const RecordFormat& format,
                           Visitor visit) {
  RecordLayout layout{};
  const auto field = [&](int64_t runs, int64_t width, int64_t element) {
    const int64_t offset = layout.size;
    visit(offset, runs, width, element);
    layout.size += (runs * width * element + format.alignment - 1) & -format.alignment;
    return offset;
  };
  const int64_t hidden = spec.hidden_size;
  for (int s = 0; s < kMostStates; ++s)
    layout.states[s] = field(s < traits.states, spec.width_of(s), s == kH ? format.narrow : format.real);
  layout.kept = field(traits.kept, hidden, format.narrow);
  layout.link = field(traits.link != Link::none, hidden, format.narrow);
  layout.unprojected = field(spec.projection, hidden, format.narrow);
  layout.normal_a = field(spec.layer_norm * traits.gates, hidden, format.narrow);
  layout.normal_e = field(spec.layer_norm * traits.gates, hidden, format.narrow);
  layout.scales = field(spec.layer_norm, format.scales, format.real);
  return layout;
}
inline RecordLayout record_layout(const Spec& spec, const CellTraits& traits, const RecordFormat& format) {
  return record_layout(spec, traits, format, [](auto...) {});
}

// A checkpoint has a row of reals, state after state, for each row that is alive at its time. They lie a
// multiple of this many steps apart, and the gaps between them are zeroed.
constexpr int64_t kCheckpointSteps = 8;

inline int64_t checkpoint_width(const Spec& spec, const CellTraits& traits) {
  return spec.output_size + (traits.states - 1) * spec.hidden_size;
}
// Rows only drop out, so a checkpoint has at most an eighth of the tokens of the 8 steps before it.
template <class TokensBefore>
int64_t checkpoint_row(int64_t t, int64_t batch, TokensBefore tokens_before) {
  return t < kCheckpointSteps ? 0 : batch + tokens_before(t - kCheckpointSteps) / kCheckpointSteps;
}
inline int64_t checkpoint_bytes(const Spec& spec, int64_t batch, int64_t tokens) {
  const int64_t rows = batch + tokens / kCheckpointSteps;
  return rows * checkpoint_width(spec, traits_of(spec)) * size_of(real_of(spec.dtype));
}

}  // namespace fused_rnn
