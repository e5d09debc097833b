// The ops on plain CPU tensors, called straight from Python.
#pragma once

#include "binding/python_array.h"
#include "binding/stack.h"

namespace fused_rnn::binding {

// Adds forward_directly and backward_directly. They take the ops' arguments by position, and return what the
// ops do, or None where it must be the op.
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

}  // namespace fused_rnn::binding
