// The usual steps of _scan/surroundings.py's walk, which every call of scan takes.
#include "binding/python/entries.h"
#include "binding/python/objects.h"

namespace fused_rnn::binding {
namespace {

// A view of surroundings.py's class of that name.
struct Walk {
  py::dict seen;
  py::list holders, lookups;
  py::set names;
  py::handle role_of, names_in;
  size_t longest;

  static Walk of(py::handle fields) {
    const Objects f = items_of(fields);
    if (!PyTuple_Check(fields.ptr()) || f.size() != 7) fail("expected a Walk");
    const auto at = [&](int index) { return py::reinterpret_borrow<py::object>(f[index]); };
    return {at(0), at(1), at(2), at(3), f[4], f[5], at(6).cast<size_t>()};
  }
};

// As gc.get_referents.
void append_referents(py::handle list, PyObject* holder) {
  const traverseproc traverse = Py_TYPE(holder)->tp_traverse;
  const auto visit = [](PyObject* referent, void* to) {
    return PyList_Append(static_cast<PyObject*>(to), referent);
  };
  if (traverse && PyObject_IS_GC(holder) && traverse(holder, visit, list.ptr()) != 0)
    throw py::error_already_set();
}

// None for a name that the namespace lacks.
void append_named(py::handle list, py::handle space, py::handle names) {
  static const py::handle get = interned("get");
  for (const py::handle name : names) {
    if (PyDict_CheckExact(space.ptr())) {
      PyObject* const found = PyDict_GetItem(space.ptr(), name.ptr());
      append(list, found ? found : Py_None);
    } else {
      append(list, checked(PyObject_CallMethodOneArg(space.ptr(), get.ptr(), name.ptr())));
    }
  }
}

void enter_function(Walk& walk, PyObject* function, py::handle following) {
  static const py::handle name = interned("__name__"), attributes = interned("__dict__");
  if (!PyFunction_Check(function)) fail("expected a function");
  for (const auto part_of : {PyFunction_GetClosure, PyFunction_GetDefaults, PyFunction_GetKwDefaults}) {
    if (PyObject* part = part_of(function)) append(following, part);
  }
  PyObject *const globals = PyFunction_GetGlobals(function), *const module =
                                                                 PyDict_GetItem(globals, name.ptr());
  const py::object names = checked(
      PyObject_CallFunctionObjArgs(walk.names_in.ptr(), PyFunction_GetCode(function),
                                   module && PyUnicode_CheckExact(module) ? module : Py_None, nullptr));
  if (names.is_none()) return;
  for (const py::handle each : names) walk.names.add(each);
  append(walk.lookups, py::make_tuple(py::handle(globals), names));
  append(following, py::handle(function).attr(attributes));
  append_named(following, globals, names);
}

// (walk, frontier): goes one step from each object. Returns where that leads, and as (role, object) those
// whose roles are left to Python.
py::object walk_objects(Objects given) {
  static const py::handle inert = interned("inert"), object = interned("object"), tensor = interned("tensor"),
                          container = interned("container"), function = interned("function");
  Walk walk = Walk::of(given[0]);
  const py::tuple frontier = py::reinterpret_borrow<py::object>(given[1]);
  py::list following, others;
  for (PyObject* item : items_of(frontier)) {
    if (item == Py_None || PyUnicode_CheckExact(item)) continue;
    const py::object role = checked(PyObject_CallOneArg(walk.role_of.ptr(), py::type::handle_of(item).ptr()));
    if (role.is(inert)) continue;
    const size_t count = walk.seen.size();
    walk.seen[id_of(item)] = py::handle(item);
    if (walk.seen.size() == count || role.is(tensor)) continue;
    if (role.is(object) || (role.is(container) && py::len(item) <= walk.longest)) {
      append(walk.holders, item), append_referents(following, item);
    } else if (role.is(function)) {
      enter_function(walk, item, following);
    } else {
      append(others, py::make_tuple(role, py::handle(item)));
    }
  }
  return py::make_tuple(following, others);
}

// (walk): what its holders hold, and its lookups find, now.
py::object read_walked(Objects given) {
  const Walk walk = Walk::of(given[0]);
  py::list objects;
  for (const py::handle holder : py::tuple(walk.holders)) append_referents(objects, holder.ptr());
  for (const py::handle lookup : py::tuple(walk.lookups)) {
    const py::tuple pair = py::reinterpret_borrow<py::object>(lookup);
    append_named(objects, pair[0], pair[1]);
  }
  return objects;
}

}  // namespace

void add_surroundings(py::module_& module) {
  add_fast_call<walk_objects, 2>(module, "walk_objects");
  add_fast_call<read_walked, 1>(module, "read_walked");
}

}  // namespace fused_rnn::binding
