// The ops of schema.h and program.h for any device. A Backend has:
//
//   static constexpr bool kIsCuda;              which format its records have
//   explicit Backend(const Tensor& input);      lives for the call, and may select the device
//   void forward(const Layer&);                 or of a span of all the layers
//   void backward(const Layer&, const LayerGradients&);
//   void run(const program::Program&);
//   void prepare(const Tensor& fresh);          optional: sees each tensor that the op allocates
#pragma once

#include "binding/program.h"
#include "binding/stack_backward.h"
#include "binding/tensor.h"

namespace fused_rnn::binding {

template <class Backend>
Tensor allocate_for(Backend& backend, const Array& like) {
  Tensor tensor = allocate(like);
  if constexpr (requires { backend.prepare(tensor); }) backend.prepare(tensor);
  return tensor;
}

// What both of the layers' ops have in common: their validated arguments, the backend, and new tensors.
template <class Backend>
class Call {
 public:
  Call(Tensor& input, std::vector<Tensor>& weights, int64_t cell, int64_t flags, OptionalTensor& h0,
       OptionalTensor& c0, OptionalTensor& batch_sizes, OptionalTensor& lengths, OptionalTensor& reset,
       OptionalTensor& dropout_mask, OptionalTensor& zoneout_seeds, double zoneout)
      : weight_arrays_(arrays_of(weights, flags)),
        arguments{array_of(input),
                  weight_arrays_,
                  cell,
                  flags,
                  {array_of(h0), array_of(c0)},
                  contiguous_array_of(batch_sizes),
                  contiguous_array_of(lengths),
                  contiguous_array_of(reset),
                  contiguous_array_of(dropout_mask),
                  contiguous_array_of(zoneout_seeds),
                  zoneout},
        stack(arguments, Backend::kIsCuda),
        backend(input) {}

  auto allocator() {
    return [this](const Array& like, bool is_result) {
      return (is_result ? results : temporaries_).emplace_back(allocate_for(backend, like)).data_ptr();
    };
  }

 private:
  static std::vector<Array> arrays_of(std::vector<Tensor>& weights, int64_t flags) {
    std::vector<Array> arrays;
    arrays.reserve(weights.size());
    for (Tensor& weight : weights) arrays.push_back(array_of(weight));
    const bool may_lie = !Backend::kIsCuda && std::ranges::all_of(arrays, &Array::lies_in_runs) &&
                         (!(flags & kBidirectional) || lie_alike(arrays));
    for (size_t i = 0; !may_lie && i < weights.size(); ++i) {
      if (!arrays[i].contiguous()) arrays[i] = contiguous_array_of(weights[i]);
    }
    return arrays;
  }

  const std::vector<Array> weight_arrays_;
  std::vector<Tensor> temporaries_;

 public:
  Arguments arguments;
  const Stack stack;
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
  const Buffers buffers = call.stack.allocate(call.allocator());
  const std::vector<Layer> layers = call.stack.forward_layers(buffers);
  if constexpr (requires { call.backend.forward(layers); }) {
    call.backend.forward(layers);
  } else {
    for (const Layer& layer : layers) call.backend.forward(layer);
  }
  return std::move(call.results);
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
  Results given{array_of(d_output), array_of(d_h_n), array_of(d_c_n), array_of(d_h_states),
                array_of(d_c_states)};
  Array saved = contiguous_array_of(saved_tensor);
  if (saved.in_storage && !is_aligned(saved))
    saved = array_of(saved_tensor = torch::stable::clone(saved_tensor));
  const StackBackward pass(call.stack, saved, given, needs, call.allocator());
  if (call.stack.empty()) {
    for (Tensor& gradient : call.results) torch::stable::zero_(gradient);
  } else {
    pass.run([&](const Layer& layer, const LayerGradients& gradients) {
      call.backend.backward(layer, gradients);
    });
  }
  return std::move(call.results);
}

template <class Backend>
std::vector<Tensor> run_program(Tensor words, std::vector<Tensor> operands, int64_t steps, int64_t batch,
                                bool reverse) {
  std::vector<Array> arrays;
  for (Tensor& operand : operands) arrays.push_back(array_of(operand));
  ProgramCall call(contiguous_array_of(words), arrays, steps, batch, reverse);
  Backend backend(operands[0]);
  std::vector<Tensor> results;
  backend.run(call.with_results(
      [&](const Array& like) { return results.emplace_back(allocate_for(backend, like)).data_ptr(); }));
  return results;
}

}  // namespace fused_rnn::binding
