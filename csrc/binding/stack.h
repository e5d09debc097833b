// A validated call of the ops in schema.h, and its translation into one Layer at a time. Free of torch.
#pragma once

#include <optional>
#include <vector>

#include "binding/array.h"
#include "binding/schema.h"
#include "cells/cells.h"

namespace fused_rnn::binding {

// Weights, batch_sizes, lengths, reset, dropout_mask and zoneout_seeds are contiguous.
struct Arguments {
  Array input;
  std::span<const Array> weights;
  int64_t cell, flags;
  Array h0, c0, batch_sizes, lengths, reset, dropout_mask, zoneout_seeds;
  double zoneout = 0;
  // Where it is not the input's: bfloat16 in a Stream, or float32 that the kernels round under autocast.
  std::optional<Element> weight_element;
};

// The forward op's results, or their gradients.
enum Result : int { kOutput, kFinalH, kFinalC, kStatesH, kStatesC, kResultCount };
struct Results {
  Array arrays[kResultCount];
};

// Where the forward pass writes. Without `saved`, the layers write to the output and to `spare` in turn.
struct Buffers {
  Results results;
  void *saved = nullptr, *spare = nullptr;
};

// The first layer's Spec. Throws for an unknown cell, or for flags that it cannot have.
Spec make_spec(int64_t cell, int64_t flags, DType dtype, int64_t input_size, int64_t hidden_size,
               int64_t output_size);

// `saved` holds each layer and direction's records or checkpoints, then the outputs of all layers but the
// last.
struct SavedSizes {
  SavedSizes(const Spec& spec, int64_t flags, int64_t layers, int64_t record_bytes);
  int64_t per_token() const { return directions * record + inner_layers * output; }
  int64_t per_checkpoint_row() const { return directions * checkpoint; }

  int64_t directions, inner_layers;    // of the whole stack
  int64_t record, checkpoint, output;  // bytes each
};

class Stack {
 public:
  // Throws unless every shape, dtype and device fits. `arguments` must outlive the Stack.
  explicit Stack(const Arguments& arguments);

  bool has(Flag flag) const { return arguments_.flags & flag; }
  bool empty() const { return sequence_.batch == 0; }
  int64_t layers() const { return layers_; }
  int64_t tokens() const { return sequence_.tokens; }
  const Arguments& arguments() const { return arguments_; }
  const Spec& spec() const { return spec_; }
  int64_t weights_per_layer() const { return arguments_.weights.size() / layers_; }

  bool returns(Result result) const;
  Shape shape_of(Result result) const;
  void expect_result(const Array& array, const char* name, Result result) const;
  int64_t saved_bytes(int64_t record_bytes) const;

  // allocate(shape, element, is_result) returns a contiguous Array. Results come in the op's order.
  template <class Allocate>
  Buffers allocate(int64_t record_bytes, Allocate allocate) const;
  // Layer `index` with its results.
  Layer forward_layer(int64_t index, const Buffers& buffers, int64_t record_bytes) const;
  // All of those, from the bottom. None for an empty batch.
  std::vector<Layer> forward_layers(const Buffers& buffers, int64_t record_bytes) const;

  // A contiguous buffer shaped like the output.
  View as_output(void* data) const;
  // Where layer `index`, not the last, keeps its output in `saved`.
  View saved_output(int64_t index, void* saved, int64_t record_bytes) const;

  // Layer `index` on `input`, without its results.
  Layer layer(int64_t index, const View& input, void* saved, int64_t record_bytes) const;

  // Points the result fields that Direction and DirectionGradients have in common at one direction's parts.
  template <class Holder>
  void place_results(Holder& holder, int64_t index, int direction, const View& output,
                     const Results& results) const {
    holder.output = output.shifted(direction * spec_.output_size * output.unit_stride);
    holder.h_n = state(results.arrays[kFinalH], index, direction);
    holder.c_n = state(results.arrays[kFinalC], index, direction);
    holder.h_states = state(results.arrays[kStatesH], index, direction);
    holder.c_states = state(results.arrays[kStatesC], index, direction);
  }
  // One layer and direction of a (N, B, _), (T, N, B, _) or single-step state.
  View state(const Array& array, int64_t index, int direction) const;

  // Calls visit(direction, which, position in the ops' list) for each of a layer's weights.
  template <class Visitor>
  void for_weights(int64_t index, Visitor visit) const {
    int64_t position = index * weights_per_layer();
    for (int direction = 0; direction < spec_.directions; ++direction) {
      for (int which = 0; which < kWeightCount; ++which) {
        if (present_weights_ >> which & 1) visit(direction, which, position++);
      }
    }
  }

 private:
  Spec spec_of(int64_t index) const;
  void check_weights();
  void check_sequence();
  void check_states() const;
  int64_t bytes_per_direction(const SavedSizes& sizes) const;

  const Arguments& arguments_;
  Spec spec_;
  CellTraits traits_;
  unsigned present_weights_ = 0;  // a bit for each Weight
  int64_t layers_;
  Sequence sequence_;
};

template <class Allocate>
Buffers Stack::allocate(int64_t record_bytes, Allocate allocate) const {
  const Element element = arguments_.input.element;
  Buffers buffers;
  for (int result = 0; result < kResultCount; ++result) {
    if (returns(Result(result)))
      buffers.results.arrays[result] = allocate(shape_of(Result(result)), element, true);
  }
  if (has(kSave)) {
    buffers.saved = allocate(Shape{saved_bytes(record_bytes)}, Element::byte, true).data;
  } else if (layers_ > 1) {
    buffers.spare = allocate(shape_of(kOutput), element, false).data;
  }
  return buffers;
}

}  // namespace fused_rnn::binding
