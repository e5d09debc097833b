// The ops on plain CPU tensors, called straight from Python.
#pragma once

#include "binding/python_array.h"
#include "binding/stack.h"
#include "cpu/passes.h"

namespace fused_rnn::binding {

// Adds forward_directly and backward_directly. They take the ops' arguments by position, and return what the
// ops do, or None where it must be the op. forward_rounding and backward_rounding do the same for float32
// weights beside a bfloat16 input, as if those had been cast.
void add_direct_calls(py::module_& module);

// Appends the weights. False if one is not a plain, contiguous tensor.
bool read_weights(py::handle sequence, std::vector<Array>& weights);

// Lets other Python threads run during a call that is long enough to be worth the switch.
class ReleaseGilIfLong {
 public:
  ReleaseGilIfLong(const Spec& spec, int64_t layers, int64_t tokens) {
    const double products = double(tokens) * layers * spec.hidden_size * (spec.input_size + spec.output_size);
    if (products > 1e5) release_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> release_;
};

// The batch is not empty. `allocate` is as for Stack::allocate.
template <class Allocate>
void run_forward(const Stack& stack, Allocate allocate) {
  const int64_t record_bytes = cpu::record_bytes(stack.spec());
  // Between small layers, a tensor would cost more than their steps.
  alignas(64) char scratch[8 << 10];
  const Spec& spec = stack.spec();
  const bool fits =
      stack.tokens() <= int64_t(sizeof scratch) / (spec.directions * spec.output_size * size_of(spec.dtype));
  const Buffers buffers =
      stack.allocate(record_bytes, [&](std::span<const int64_t> shape, Element element, bool is_result) {
        return !is_result && fits ? Array{.data = scratch} : allocate(shape, element, is_result);
      });
  const int threads = pool_size();
  const ReleaseGilIfLong release(spec, stack.layers(), stack.tokens());
  if (stack.layers() > 1) return cpu::forward(stack.forward_layers(buffers, record_bytes), threads);
  const Layer layer = stack.forward_layer(0, buffers, record_bytes);  // a small step would notice the heap
  cpu::forward({&layer, 1}, threads);
}

}  // namespace fused_rnn::binding
