// Functions that Python calls without pybind11, whose argument parsing would add a tenth to a small step.
#pragma once

#include "binding/python_array.h"

namespace fused_rnn::binding {

template <py::object (*Function)(std::span<PyObject* const>), int Least, int Most = Least>
void add_fast_call(py::module_& module, const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      if (count < Least || count > Most) fail("expected ", Least, " to ", Most, " arguments, got ", count);
      return Function({arguments, size_t(count)}).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef methods[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

}  // namespace fused_rnn::binding
