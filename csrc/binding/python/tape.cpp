// The bookkeeping of _scan/tape.py, which runs for every torch function in every call of scan.
#include "binding/python/entries.h"
#include "binding/python/objects.h"

namespace fused_rnn::binding {
namespace {

bool is_sequence(py::handle object) { return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()); }

// A view of tape.py's class of that name.
class Ledger {
 public:
  explicit Ledger(py::handle fields) {
    const Objects f = items_of(fields);
    if (!PyTuple_Check(fields.ptr()) || f.size() != 7 || !PyDict_Check(f[0]) || !PyType_Check(f[4]) ||
        !PyType_IsSubtype(as_type(f[4]), &PyTuple_Type) || !PyType_Check(f[5]))
      fail("expected a Ledger");
    slots_ = f[0], tensors_ = f[1], foreign_ = f[2], odd_ = f[3];
    slot_type_ = as_type(f[4]), tensor_type_ = as_type(f[5]), strided_ = f[6];
  }

  bool is_tensor(py::handle value) const { return PyObject_TypeCheck(value.ptr(), tensor_type_); }

  py::object add(py::handle tensor, bool varying) {
    static const py::handle shape = interned("shape"), dtype = interned("dtype"), layout = interned("layout"),
                            is_nested = interned("is_nested");
    if (!is_plain(tensor.ptr()) || tensor.attr(layout).ptr() != strided_.ptr() ||
        tensor.attr(is_nested).ptr() == Py_True)
      return append(odd_, tensor), new_slot(py::make_tuple(-1, py::tuple(), py::none(), varying));
    const py::object slot =
        new_slot(py::make_tuple(py::len(tensors_), tensor.attr(shape), tensor.attr(dtype), varying));
    slots_[id_of(tensor)] = slot;
    append(tensors_, tensor);
    return slot;
  }

  py::object encode(py::handle value, int depth = 0) {
    if (is_tensor(value)) return slot_of(value);
    if (depth > kDeepest) throw py::value_error("an argument of a torch function is nested too deeply");
    if (PySlice_Check(value.ptr())) {
      const PySliceObject* slice = reinterpret_cast<PySliceObject*>(value.ptr());
      return py::make_tuple(py::type::handle_of(value), encode(slice->start, depth + 1),
                            encode(slice->stop, depth + 1), encode(slice->step, depth + 1));
    }
    if (!is_sequence(value)) return py::make_tuple(py::type::handle_of(value), value);
    const py::tuple items = py::reinterpret_borrow<py::object>(value);
    py::tuple encoded(1 + items.size());
    encoded[0] =
        py::handle(reinterpret_cast<PyObject*>(PyList_Check(value.ptr()) ? &PyList_Type : &PyTuple_Type));
    for (size_t index = 0; PyObject* item : items_of(items)) encoded[++index] = encode(item, depth + 1);
    return encoded;
  }

  bool varies = false;  // whether anything does that has been encoded

 private:
  static constexpr int kDeepest = 200;

  static PyTypeObject* as_type(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type); }

  py::object slot_of(py::handle tensor) {
    const py::handle slot = PyDict_GetItem(slots_.ptr(), id_of(tensor).ptr());
    if (!slot) return append(foreign_, tensor), add(tensor, false);
    const Objects fields = items_of(slot);
    varies |= !fields.empty() && fields.back() == Py_True;
    return py::reinterpret_borrow<py::object>(slot);
  }

  py::object new_slot(const py::tuple& fields) const {
    return checked(PyTuple_Type.tp_new(slot_type_, py::make_tuple(fields).ptr(), nullptr));
  }

  py::handle slots_, tensors_, foreign_, odd_, strided_;
  PyTypeObject *slot_type_, *tensor_type_;
};

// (ledger, value): the value with a slot for each tensor, and whether any of those varies.
py::object encode_for_tape(Objects given) {
  Ledger ledger(given[0]);
  const py::object encoded = ledger.encode(given[1]);
  return py::make_tuple(encoded, ledger.varies);
}

// (ledger, a function's result, whether it varies): a new slot for each tensor in it.
py::object add_to_tape(Objects given) {
  Ledger ledger(given[0]);
  const bool varies = given[2] == Py_True;
  if (ledger.is_tensor(given[1])) return py::make_tuple(ledger.add(given[1], varies));
  py::list slots;
  if (is_sequence(given[1])) {
    const py::tuple parts = py::reinterpret_borrow<py::object>(given[1]);
    for (PyObject* part : items_of(parts)) {
      if (ledger.is_tensor(part)) slots.append(ledger.add(part, varies));
    }
  }
  return py::tuple(slots);
}

}  // namespace

void add_tape(py::module_& module) {
  add_fast_call<encode_for_tape, 2>(module, "encode_for_tape");
  add_fast_call<add_to_tape, 3>(module, "add_to_tape");
}

}  // namespace fused_rnn::binding
