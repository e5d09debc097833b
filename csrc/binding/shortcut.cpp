#include "binding/shortcut.h"

#include "binding/direct.h"
#include "binding/fast_call.h"

namespace fused_rnn::binding {
namespace {

py::object own_parameters(std::span<PyObject* const> given) {
  static PyObject* const parameters_name = PyUnicode_InternFromString("_parameters");
  PyObject *attributes = given[0], *names = given[1];
  PyObject* parameters = PyDict_GetItem(attributes, parameters_name);
  if (!parameters || !PyDict_CheckExact(parameters) || !PyTuple_Check(names)) return py::none();
  py::tuple found(PyTuple_GET_SIZE(names));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject *name = PyTuple_GET_ITEM(names, i), *parameter = PyDict_GetItem(parameters, name);
    if (!parameter || PyDict_GetItem(attributes, name)) return py::none();
    PyTuple_SET_ITEM(found.ptr(), i, Py_NewRef(parameter));
  }
  return found;
}

// Holds the sizes and strides of an Array whose axes are not its tensor's.
class Axes {
 public:
  // Adds a batch axis of size 1. The array has one or two axes.
  Array batched(const Array& array) {
    const int64_t last = array.dim() - 1;
    sizes_[0] = array.sizes[0], strides_[0] = array.strides[0];
    sizes_[last] = 1, strides_[last] = 0;
    sizes_[last + 1] = array.sizes[last], strides_[last + 1] = array.strides[last];
    return of(array, last + 2);
  }

  // Swaps the first two of three axes.
  Array transposed(const Array& array) {
    for (int axis = 0; const int source : {1, 0, 2})
      sizes_[axis] = array.sizes[source], strides_[axis++] = array.strides[source];
    return of(array, 3);
  }

 private:
  Array of(const Array& array, size_t dim) const {
    return {true, array.data, array.element, kHost, {sizes_, dim}, strides_};
  }

  int64_t sizes_[3], strides_[3];
};

class ModuleCall {
 public:
  // False unless the tensors are plain, and alike in dtype and number of axes.
  bool read(py::handle input, py::handle weights, int64_t cell, int64_t flags, py::handle hx,
            bool batch_first) {
    Array& x = arguments_.input = plain_tensor(input);
    if (!x || x.empty() || !read_weights(weights, weights_)) return false;
    input_ = input, arguments_.weights = weights_, arguments_.cell = cell, arguments_.flags = flags;
    const int64_t dim = x.dim(), batched_dim = flags & kSingleStep ? 2 : 3;
    unbatched_ = dim == batched_dim - 1;
    if (!unbatched_ && dim != batched_dim) return false;
    batch_first_ = batch_first && dim == 3;
    x = unbatched_ ? new_axes().batched(x) : batch_first_ ? new_axes().transposed(x) : x;

    const auto read_state = [&](py::handle given, Array& state) {
      state = plain_tensor(given);
      if (state.element != x.element || state.dim() != dim) return false;
      if (unbatched_) state = new_axes().batched(state);
      return true;
    };
    if (hx.is_none()) return true;
    if (!has_c()) return read_state(hx, arguments_.h0);
    return PyTuple_CheckExact(hx.ptr()) && PyTuple_GET_SIZE(hx.ptr()) == 2 &&
           read_state(PyTuple_GET_ITEM(hx.ptr(), 0), arguments_.h0) &&
           read_state(PyTuple_GET_ITEM(hx.ptr(), 1), arguments_.c0);
  }

  py::object run() {
    std::optional<Stack> stack;
    try {
      stack.emplace(arguments_);
    } catch (const std::runtime_error&) {
      return py::none();  // Python words the error as torch.nn does
    }
    run_forward(*stack, [&](std::span<const int64_t> shape, Element, bool) { return allocate(shape); });
    const py::object* first = tensors_ + is_layer();
    const py::object state = has_c() ? py::make_tuple(first[0], first[1]) : first[0];
    return is_layer() ? py::make_tuple(tensors_[0], state) : state;
  }

 private:
  bool has_c() const { return arguments_.cell == int64_t(CellKind::lstm); }
  bool is_layer() const { return !(arguments_.flags & kSingleStep); }
  Axes& new_axes() { return axes_[used_axes_++]; }

  // `shape` is the op's, and the tensor gets the caller's.
  Array allocate(std::span<const int64_t> shape) {
    Array array;
    const bool is_output = used_tensors_ == 0 && is_layer();
    py::object& tensor = tensors_[used_tensors_++];
    if (unbatched_) {
      tensor = new_tensor(input_, is_layer() ? Shape{shape[0], shape[2]} : Shape{shape[1]}, array);
      return new_axes().batched(array);
    }
    if (batch_first_ && is_output) {
      tensor = new_transposed_tensor(input_, shape, array);
      return new_axes().transposed(array);
    }
    tensor = new_tensor(input_, shape, array);
    return array;
  }

  py::handle input_;
  Arguments arguments_;
  std::vector<Array> weights_;
  bool unbatched_ = false, batch_first_ = false;
  py::object tensors_[4];  // the output, h, c, and a buffer between layers, where there are such
  Axes axes_[3 + 4];       // for the input, the state and those
  int used_tensors_ = 0, used_axes_ = 0;
};

py::object infer(std::span<PyObject* const> given) {
  const int64_t cell = py::handle(given[2]).cast<int64_t>(), flags = py::handle(given[3]).cast<int64_t>();
  const py::handle batch_first = given[5];
  if (flags & (kSave | kReturnStates) || !PyBool_Check(batch_first.ptr())) return py::none();
  ModuleCall call;
  return call.read(given[0], given[1], cell, flags, given[4], batch_first.ptr() == Py_True) ? call.run()
                                                                                            : py::none();
}

}  // namespace

void add_shortcuts(py::module_& module) {
  add_fast_call<own_parameters, 2>(module, "own_parameters");
  add_fast_call<infer, 6>(module, "infer");
}

}  // namespace fused_rnn::binding
