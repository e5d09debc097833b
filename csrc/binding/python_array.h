// Reads and makes tensors and NumPy arrays without torch's dispatcher, which costs more than a small step.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "binding/array.h"

namespace fused_rnn::binding {

namespace py = pybind11;

// Absent for anything but a plain CPU tensor or Parameter whose memory holds its values.
Array plain_tensor(py::handle object);

// A contiguous, uninitialised CPU tensor, which `array` then describes. `like` is a plain tensor, and gives
// the dtype unless `element` does.
py::object new_tensor(py::handle like, std::span<const int64_t> shape, Array& array,
                      std::optional<Element> element = {});

// The same for the shape (T, B, size), but the tensor is its transpose, (B, T, size).
py::object new_transposed_tensor(py::handle like, std::span<const int64_t> shape, Array& array);

// Absent for anything but an aligned float32 or float64 ndarray of at most three axes.
Array plain_ndarray(py::handle object, int64_t (&strides)[3]);

py::object new_ndarray(std::span<const int64_t> shape, Element element, Array& array);

// torch.get_num_threads()
int pool_size();

}  // namespace fused_rnn::binding
