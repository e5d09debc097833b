// What a module's call does in Python, done natively for the calls that are short enough to notice.
#pragma once

#include "binding/python_array.h"

namespace fused_rnn::binding {

// Adds two functions. Each returns None wherever it is not sure, and Python then goes the long way.
//
//   own_parameters(vars(module), names)   the parameters of these names, unless an attribute shadows one
//   infer(input, weights, cell, flags, hx, batch_first)   what a layer or a cell returns, without autograd
void add_shortcuts(py::module_& module);

}  // namespace fused_rnn::binding
