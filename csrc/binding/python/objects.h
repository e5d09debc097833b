// Short forms of Python's C interface, where pybind11's own cost too much.
#pragma once

#include "binding/python/arrays.h"

namespace fused_rnn::binding {

// Never released.
inline py::handle interned(const char* text) { return checked(PyUnicode_InternFromString(text)).release(); }

inline py::object id_of(py::handle object) { return checked(PyLong_FromVoidPtr(object.ptr())); }

inline void append(py::handle list, py::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) != 0) throw py::error_already_set();
}

}  // namespace fused_rnn::binding
