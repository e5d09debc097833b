// The ops of schema.h for any device. A Backend has:
//
//   static int64_t record_bytes(const Spec&);   saved bytes for each token and direction
//   explicit Backend(const Tensor& input);      lives for the call, and may select the device
//   void forward(const Layer&);
//   void backward(const Layer&, const LayerGradients&);
//   void prepare(const Tensor& fresh);          optional: sees each tensor that the op allocates
#pragma once

#include "binding/stack.h"
#include "binding/tensor.h"

namespace fused_rnn::binding {

// What both ops have in common: their validated arguments, the backend, and the tensors that they allocate.
template <class Backend>
class Call {
 public:
  Call(const Tensor& input, std::vector<Tensor>& weights, int64_t cell, int64_t flags,
       const OptionalTensor& h0, const OptionalTensor& c0, OptionalTensor& batch_sizes,
       OptionalTensor& lengths, OptionalTensor& reset, OptionalTensor& dropout_mask,
       OptionalTensor& zoneout_seeds, double zoneout)
      : weight_arrays_(arrays_of(weights)),
        arguments{array_of(input),
                  weight_arrays_,
                  cell,
                  flags,
                  array_of(h0),
                  array_of(c0),
                  contiguous_array_of(batch_sizes),
                  contiguous_array_of(lengths),
                  contiguous_array_of(reset),
                  contiguous_array_of(dropout_mask),
                  contiguous_array_of(zoneout_seeds),
                  zoneout},
        stack(arguments),
        record_bytes(Backend::record_bytes(stack.spec())),
        backend(input) {}

  Array add_result(std::span<const int64_t> shape, Element element) {
    return add_to(results, shape, element);
  }
  Array add_temporary(std::span<const int64_t> shape, Element element) {
    return add_to(temporaries_, shape, element);
  }

 private:
  static std::vector<Array> arrays_of(std::vector<Tensor>& weights) {
    std::vector<Array> arrays;
    arrays.reserve(weights.size());
    for (Tensor& weight : weights) arrays.push_back(contiguous_array_of(weight));
    return arrays;
  }

  Array add_to(std::vector<Tensor>& tensors, std::span<const int64_t> shape, Element element) {
    const Tensor& tensor = tensors.emplace_back(allocate(shape, element, arguments.input.device));
    if constexpr (requires { backend.prepare(tensor); }) backend.prepare(tensor);
    return array_of(tensor);
  }

  const std::vector<Array> weight_arrays_;
  std::vector<Tensor> temporaries_;

 public:
  const Arguments arguments;
  const Stack stack;
  const int64_t record_bytes;
  Backend backend;
  std::vector<Tensor> results;
};

template <class Backend>
std::vector<Tensor> forward(Tensor input, std::vector<Tensor> weights, int64_t cell, int64_t flags,
                            OptionalTensor h0, OptionalTensor c0, OptionalTensor batch_sizes,
                            OptionalTensor lengths, OptionalTensor reset, OptionalTensor dropout_mask,
                            OptionalTensor zoneout_seeds, double zoneout) {
  Call<Backend> call(input, weights, cell, flags, h0, c0, batch_sizes, lengths, reset, dropout_mask,
                     zoneout_seeds, zoneout);
  const Buffers buffers =
      call.stack.allocate(call.record_bytes, [&](const Shape& shape, Element element, bool is_result) {
        return is_result ? call.add_result(shape, element) : call.add_temporary(shape, element);
      });
  call.stack.forward(buffers, call.record_bytes, [&](const Layer& layer) { call.backend.forward(layer); });
  return std::move(call.results);
}

// The positions in `needs`.
enum Needed : int { kNeedsInput, kNeedsH0, kNeedsC0, kNeedsFirstWeight };

// Allocates the gradients that `needs` marks, and returns an Array for every position.
template <class Backend>
std::vector<Array> add_gradients(Call<Backend>& call, const std::vector<int64_t>& needs) {
  const Arguments& given = call.arguments;
  std::vector<Array> arrays{given.input, given.h0, given.c0};
  arrays.insert(arrays.end(), given.weights.begin(), given.weights.end());
  if (needs.size() != arrays.size())
    fail("needs must have ", arrays.size(), " entries, but has ", needs.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (needs[i] && !arrays[i]) fail("an absent initial state has no gradient");
    const Element element = i < kNeedsFirstWeight ? arrays[i].element : Element(real_of(given.input.dtype()));
    arrays[i] = needs[i] ? call.add_result(arrays[i].sizes, element) : Array{};
  }
  return arrays;
}

template <class Backend>
std::vector<Tensor> backward(Tensor input, std::vector<Tensor> weights, int64_t cell, int64_t flags,
                             OptionalTensor h0, OptionalTensor c0, OptionalTensor batch_sizes,
                             OptionalTensor lengths, OptionalTensor reset, OptionalTensor dropout_mask,
                             OptionalTensor zoneout_seeds, double zoneout, Tensor saved_tensor,
                             OptionalTensor d_output, OptionalTensor d_h_n, OptionalTensor d_c_n,
                             OptionalTensor d_h_states, OptionalTensor d_c_states,
                             std::vector<int64_t> needs) {
  Call<Backend> call(input, weights, cell, flags, h0, c0, batch_sizes, lengths, reset, dropout_mask,
                     zoneout_seeds, zoneout);
  const Stack& stack = call.stack;
  const Results given{array_of(d_output), array_of(d_h_n), array_of(d_c_n), array_of(d_h_states),
                      array_of(d_c_states)};
  const char* names[] = {"d_output", "d_h_n", "d_c_n", "d_h_states", "d_c_states"};
  for (int result = 0; result < kResultCount; ++result) {
    stack.expect_result(given.arrays[result], names[result], Result(result));
  }
  Array saved = contiguous_array_of(saved_tensor);
  if (!saved || saved_tensor.element_size() != 1) fail("saved must be the bytes that forward returned");
  // A saved-tensor hook may hand the bytes back at any address.
  if (reinterpret_cast<uintptr_t>(saved.data) % 16)
    saved = array_of(saved_tensor = torch::stable::clone(saved_tensor));
  expect(saved, "saved", Shape{stack.saved_bytes(call.record_bytes)}, Element::other,
         call.arguments.input.device);

  const std::vector<Array> wanted = add_gradients(call, needs);
  if (stack.empty() || call.results.empty()) {
    for (Tensor& gradient : call.results) torch::stable::zero_(gradient);
    return std::move(call.results);
  }

  // Layers below the lowest one with a wanted gradient are skipped.
  const int64_t first_wanted = std::ranges::find_if(wanted, &Array::present) - wanted.begin();
  const int64_t lowest = std::max<int64_t>(first_wanted - kNeedsFirstWeight, 0) / stack.weights_per_layer();
  void* between[2] = {};
  View d_above = stack.over_time(given.arrays[kOutput]);
  for (int64_t index = stack.layers() - 1; index >= lowest; --index) {
    const View layer_input = index == 0 ? stack.over_time(call.arguments.input)
                                        : stack.saved_output(index - 1, saved.data, call.record_bytes);
    LayerGradients gradients;
    if (index == 0) gradients.input = stack.over_time(wanted[kNeedsInput]);
    if (index > lowest) {
      if (!between[index % 2])
        between[index % 2] = call.add_temporary(stack.shape_of(kOutput), call.arguments.input.element).data;
      gradients.input = stack.as_output(between[index % 2]);
    }
    for (int direction = 0; direction < stack.spec().directions; ++direction) {
      DirectionGradients& own = gradients.directions[direction];
      stack.place_results(own, index, direction, d_above, given);
      own.h0 = stack.state(wanted[kNeedsH0], index, direction);
      own.c0 = stack.state(wanted[kNeedsC0], index, direction);
    }
    stack.for_weights(index, [&](int direction, int which, int64_t position) {
      gradients.directions[direction].weights[which] = wanted[kNeedsFirstWeight + position].data;
    });
    call.backend.backward(stack.layer(index, layer_input, saved.data, call.record_bytes), gradients);
    d_above = gradients.input;
  }
  return std::move(call.results);
}

}  // namespace fused_rnn::binding
