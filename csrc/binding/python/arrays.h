// Reads and makes tensors and NumPy arrays without torch's dispatcher, which costs more than a small step.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "binding/array.h"

namespace fused_rnn::binding {

namespace py = pybind11;

// A Tensor or a Parameter, and no subclass.
bool is_plain(PyObject* object);

// Absent for anything but a plain CPU tensor whose values lie in its storage, which `storage` then holds.
// torch's methods let other threads run, and those may give the tensor another.
Array read_tensor(py::handle object, py::object& storage);

// Absent unless the object's attribute `packed` is a PackedMatrix, which `holder` then holds.
Array read_packed(py::handle object, py::object& holder);

// The same for many tensors, whose storages it holds for as long as it lives.
class TensorReader {
 public:
  TensorReader() { storages_.reserve(16); }

  Array read(py::handle object) { return read_tensor(object, storages_.emplace_back()); }
  // Each is false for what it cannot read.
  bool read_optional(py::handle object, Array& array) { return object.is_none() || (array = read(object)); }
  bool read_weights(py::handle sequence, std::vector<Array>& weights);

 private:
  std::vector<py::object> storages_;
};

// Whether a tensor, on any device, is a view into memory that has been freed or shrunk.
bool overruns_storage(py::handle tensor);

// Each makes an uninitialised CPU tensor or ndarray laid out as `like` is, and returns its data.
void* new_tensor(const Array& like, py::object& tensor, bool is_record = false);
void* new_fixed_tensor(const Array& like,
                       py::object& tensor);  // float32 or float64: quicker, but it cannot grow
void* new_ndarray(const Array& like, py::object& ndarray);

// Absent for anything but an aligned float32, float64, int64 or bool ndarray of at most three axes.
Array read_ndarray(py::handle object);

// The items of a tuple or a list.
inline std::span<PyObject* const> items_of(py::handle sequence) {
  if (!PyList_Check(sequence.ptr()) && !PyTuple_Check(sequence.ptr()))
    throw py::type_error("expected a tuple or a list");
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// torch.get_num_threads()
int pool_size();

}  // namespace fused_rnn::binding
