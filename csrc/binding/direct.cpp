#include "binding/direct.h"

#include "cpu/passes.h"

namespace fused_rnn::binding {
namespace {

py::object run(PyObject* const* given) {
  Arguments arguments{.input = plain_tensor(given[0]),
                      .cell = py::handle(given[2]).cast<int64_t>(),
                      .flags = py::handle(given[3]).cast<int64_t>()};
  if (!arguments.input) return py::none();
  if (given[4] != Py_None && !(arguments.h0 = plain_tensor(given[4]))) return py::none();
  if (given[5] != Py_None && !(arguments.c0 = plain_tensor(given[5]))) return py::none();
  std::vector<Array> weights;
  if (!read_weights(given[1], weights)) return py::none();
  arguments.weights = weights;
  const Stack stack(arguments);
  if (stack.empty()) return py::none();

  py::list returned;
  py::object temporary;
  const int64_t record_bytes = cpu::record_bytes(stack.spec());
  const Buffers buffers =
      stack.allocate(record_bytes, [&](const Shape& shape, Element element, bool is_result) {
        Array array;
        py::object tensor = new_tensor(shape, element, array);
        is_result ? returned.append(tensor) : void(temporary = tensor);
        return array;
      });
  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(stack.spec(), stack.layers(), stack.tokens());
    stack.forward(buffers, record_bytes, [&](const Layer& layer) { cpu::forward(layer, threads); });
  }
  return returned;
}

}  // namespace

bool read_weights(py::handle sequence, std::vector<Array>& weights) {
  if (!PyList_Check(sequence.ptr()) && !PyTuple_Check(sequence.ptr())) return false;
  const std::span items(PySequence_Fast_ITEMS(sequence.ptr()), PySequence_Fast_GET_SIZE(sequence.ptr()));
  weights.reserve(items.size());
  for (PyObject* item : items) {
    const Array& weight = weights.emplace_back(plain_tensor(item));
    if (!weight || !weight.contiguous()) return false;
  }
  return true;
}

PyObject* forward_directly(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != 6) fail("forward_directly takes 6 arguments");
    return run(arguments).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace fused_rnn::binding
