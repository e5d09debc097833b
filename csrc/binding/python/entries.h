// Functions that Python calls without pybind11, whose argument parsing would add a tenth to a small step.
#pragma once

#include <optional>

#include "binding/python/arrays.h"

namespace fused_rnn::binding {

using Objects = std::span<PyObject* const>;

template <py::object (*Function)(Objects), int Count>
void add_fast_call(py::module_& module, const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      if (count != Count) fail("expected ", Count, " arguments, got ", count);
      return Function({arguments, size_t(count)}).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef methods[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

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

// What each file of this folder adds to the module.
void add_direct_calls(py::module_& module);
void add_packed_matrix(py::module_& module);
void add_stream(py::module_& module);
void add_attribute_reading(py::module_& module);
void add_program_calls(py::module_& module);
void add_tape(py::module_& module);
void add_surroundings(py::module_& module);
void add_tables(py::module_& module);

}  // namespace fused_rnn::binding
