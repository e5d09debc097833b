// Reading a module's weights. nn.Module.__getattr__ takes longer for four of them than a small step does.
#include "binding/python/entries.h"

namespace fused_rnn::binding {
namespace {

// (nn.Module.__getattr__, the name of the dict that it looks in first, module, names): getattr for each name.
py::object read_attributes(Objects given) {
  static PyObject* const getattr_name = PyUnicode_InternFromString("__getattr__");
  static PyObject* const getattribute_name = PyUnicode_InternFromString("__getattribute__");
  PyObject *module = given[2], *parameters = nullptr;
  PyTypeObject* type = Py_TYPE(module);
  const py::object attributes = checked(PyObject_GenericGetDict(module, nullptr));
  if (_PyType_Lookup(type, getattr_name) == given[0] &&
      _PyType_Lookup(type, getattribute_name) == _PyType_Lookup(&PyBaseObject_Type, getattribute_name)) {
    parameters = PyDict_GetItem(attributes.ptr(), given[1]);
  }
  const auto held = py::reinterpret_borrow<py::object>(parameters);
  const py::tuple names = py::reinterpret_borrow<py::object>(given[3]);
  py::tuple found(names.size());
  for (Py_ssize_t i = 0; PyObject* name : items_of(names)) {
    PyObject* parameter =
        parameters && PyDict_CheckExact(parameters) ? PyDict_GetItem(parameters, name) : nullptr;
    const bool unshadowed =
        parameter && !PyDict_GetItem(attributes.ptr(), name) && !_PyType_Lookup(type, name);
    PyTuple_SET_ITEM(
        found.ptr(), i++,
        unshadowed ? Py_NewRef(parameter) : checked(PyObject_GetAttr(module, name)).release().ptr());
  }
  return found;
}

// (one, other): whether two lists or tuples hold the very same objects.
py::object are_same(Objects given) {
  return py::bool_(std::ranges::equal(items_of(given[0]), items_of(given[1])));
}

}  // namespace

void add_attribute_reading(py::module_& module) {
  add_fast_call<read_attributes, 4>(module, "read_attributes");
  add_fast_call<are_same, 2>(module, "are_same");
}

}  // namespace fused_rnn::binding
