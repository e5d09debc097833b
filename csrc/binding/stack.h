// A call of the ops in schema.h: validated (validate.cpp), and laid out as one Layer at a time (layout.cpp).
// Free of torch.
#pragma once

#include <vector>

#include "binding/axes.h"
#include "binding/schema.h"
#include "cells/record.h"
#include "cells/weights.h"

namespace fused_rnn::binding {

// batch_sizes, lengths, reset, dropout_mask and zoneout_seeds are contiguous. So are the weights, unless on
// the CPU they lie in runs and, with two directions, alike.
struct Arguments {
  Array input;
  std::span<const Array> weights;
  int64_t cell, flags;
  Array initial[kMostStates], batch_sizes, lengths, reset, dropout_mask, zoneout_seeds;
  double zoneout = 0;
  // Where it is not the input's: bfloat16 in a Stream, or float32 that the kernels round under autocast.
  Element weight_element = Element::other;
};

// The forward op's results, or their gradients: the output, each final state, and each state's history.
enum Result : int { kOutput, kFinal, kHistory = kFinal + kMostStates, kResultCount = kHistory + kMostStates };
struct Results {
  Array arrays[kResultCount];
};

// Where the forward pass writes. Without `saved`, the layers write to the output and to `spare` in turn.
struct Buffers {
  Results results;
  void *saved = nullptr, *spare = nullptr;
};

// `saved` holds each layer and direction's records or checkpoints, the outputs of all layers but the last,
// and on the CPU these bytes, which no lossy compression leaves as they are.
constexpr char kSeal[16] = "STUVWXYZ[abcdef";

// The first layer's Spec. Throws for an unknown cell, or for flags that it cannot have.
Spec make_spec(int64_t cell, int64_t flags, DType dtype, int64_t input_size, int64_t hidden_size,
               int64_t output_size);

class Stack {
 public:
  // Gives `arguments`, which must outlive the Stack, the kernels' axes. Throws unless everything fits.
  explicit Stack(Arguments& arguments, bool is_cuda = false);

  bool has(Flag flag) const { return arguments_.flags & flag; }
  bool empty() const { return sequence_.batch == 0; }
  int64_t layers() const { return layers_; }
  int64_t tokens() const { return sequence_.tokens; }
  const Spec& spec() const { return spec_; }

  // allocate(array, is_result) returns the data for an Array that has none. Results come in the op's order.
  template <class Allocate>
  Buffers allocate(Allocate allocate) const;
  // Layer `index` with its results.
  Layer forward_layer(int64_t index, const Buffers& buffers) const;
  // All of those, from the bottom. None for an empty batch.
  std::vector<Layer> forward_layers(const Buffers& buffers) const;

 private:
  friend class StackBackward;

  void check_weights();
  void check_packed_weights();
  void check_sequence();
  void check_states() const;
  void expect_result(const Array& array, const char* name, int result) const;

  bool returns(int result) const;
  Shape shape_of(int result) const;
  Array dense(const Shape& shape, Element element) const {
    return Array::dense(shape, element, arguments_.input.device);
  }
  Array dense_output() const { return dense(shape_of(kOutput), arguments_.input.element); }
  int64_t weights_per_layer() const { return arguments_.weights.size() / layers_; }
  Spec spec_of(int64_t index) const;

  int64_t saved_per_direction() const;
  // Where layer `index` keeps its output in `saved`. The last layer's place holds the seal.
  int64_t saved_output_offset(int64_t index) const;
  int64_t saved_bytes() const { return saved_output_offset(layers_ - 1) + sizeof kSeal; }

  // A contiguous buffer shaped like the output.
  View as_output(void* data) const;
  // One layer and direction of a (N, B, _), (T, N, B, _) or single-step state.
  View state(const Array& array, int64_t index, int direction) const;
  // Layer `index`, without its results.
  Layer layer(int64_t index, void* saved) const;

  // Points the result fields that Direction and DirectionGradients have in common at one direction's parts.
  template <class Holder>
  void place_results(Holder& holder, int64_t index, int direction, const View& output,
                     const Results& results) const {
    holder.output = output.shifted(direction * spec_.output_size * output.unit_stride);
    for (int s = 0; s < traits_.states; ++s) {
      holder.final[s] = state(results.arrays[kFinal + s], index, direction);
      holder.history[s] = state(results.arrays[kHistory + s], index, direction);
    }
  }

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

  const Arguments& arguments_;
  const bool is_cuda_;
  Axes axes_;
  Spec spec_;
  CellTraits traits_;
  unsigned present_weights_ = 0;  // a bit for each Weight
  int64_t layers_;
  Sequence sequence_;
};

template <class Allocate>
Buffers Stack::allocate(Allocate allocate) const {
  Buffers buffers;
  for (int result = 0; result < kResultCount; ++result) {
    if (!returns(result)) continue;
    Array& array = buffers.results.arrays[result] = dense(shape_of(result), arguments_.input.element);
    array.data = allocate(axes_.for_caller(array, result == kOutput), true);
  }
  if (has(kSave)) {
    const int64_t bytes = saved_bytes();
    buffers.saved = allocate(dense({bytes}, Element::byte), true);
    if (arguments_.input.device == kHost)
      std::copy_n(kSeal, sizeof kSeal, static_cast<char*>(buffers.saved) + bytes - sizeof kSeal);
  } else if (layers_ > 1) {
    buffers.spare = allocate(dense_output(), false);
  }
  return buffers;
}

}  // namespace fused_rnn::binding
