#include "binding/direct.h"

#include "binding/fast_call.h"
#include "binding/stack_backward.h"

namespace fused_rnn::binding {
namespace {

// False for anything but None or a plain tensor.
bool read_optional(PyObject* object, Array& array) {
  return object == Py_None || (array = plain_tensor(object));
}

constexpr int kLeastArguments = 6, kForwardArguments = 12,
              kBackwardArguments = kForwardArguments + kResultCount + 2;

// The arguments that both ops take, and the tensors that they allocate.
class DirectCall {
 public:
  // False where it must be the op.
  bool read(std::span<PyObject* const> given, bool rounding) {
    input_ = given[0];
    arguments.cell = py::handle(given[2]).cast<int64_t>();
    arguments.flags = py::handle(given[3]).cast<int64_t>();
    if (!(arguments.input = plain_tensor(given[0])) || !read_weights(given[1], weights_)) return false;
    arguments.weights = weights_;
    if (rounding && !leave_rounding_to_kernels()) return false;
    if (!read_optional(given[4], arguments.h0) || !read_optional(given[5], arguments.c0)) return false;
    given = given.subspan(kLeastArguments);
    for (Array* array : {&arguments.batch_sizes, &arguments.lengths, &arguments.reset,
                         &arguments.dropout_mask, &arguments.zoneout_seeds}) {
      if (given.empty()) break;
      if (!read_optional(given[0], *array) || !array->contiguous()) return false;
      given = given.subspan(1);
    }
    if (!given.empty()) arguments.zoneout = py::handle(given[0]).cast<double>();
    return !arguments.input.empty();
  }

  auto allocator() {
    return [this](std::span<const int64_t> shape, Element element, bool is_result) {
      Array array;
      py::object tensor = element == arguments.input.element ? new_tensor(input_, shape, array)
                                                             : new_tensor(input_, shape, array, element);
      is_result ? results.append(tensor) : temporaries_.push_back(tensor);
      return array;
    };
  }

  Arguments arguments;
  py::list results;

 private:
  bool leave_rounding_to_kernels() {
    arguments.weight_element = Element::float32;
    return arguments.input.element == Element::bfloat16 && cpu::rounds_float_weights() &&
           std::ranges::all_of(weights_,
                               [](const Array& weight) { return weight.element == Element::float32; });
  }

  py::handle input_;
  std::vector<Array> weights_;
  std::vector<py::object> temporaries_;
};

template <bool Rounding>
py::object forward(std::span<PyObject* const> given) {
  DirectCall call;
  if (!call.read(given, Rounding)) return py::none();
  const Stack stack(call.arguments);
  run_forward(stack, call.allocator());
  return call.results;
}

template <bool Rounding>
py::object backward(std::span<PyObject* const> given) {
  DirectCall call;
  const Array saved = plain_tensor(given[kForwardArguments]);
  const bool usable =
      saved && saved.contiguous() && reinterpret_cast<uintptr_t>(saved.data) % kSavedAlignment == 0;
  if (!usable || !call.read(given, Rounding)) return py::none();
  Results incoming;
  for (int result = 0; result < kResultCount; ++result) {
    if (!read_optional(given[kForwardArguments + 1 + result], incoming.arrays[result])) return py::none();
  }
  std::vector<int64_t> needs;
  for (const py::handle need : py::handle(given.back())) needs.push_back(need.cast<bool>());
  const Stack stack(call.arguments);
  const StackBackward pass(stack, saved, cpu::record_bytes(stack.spec()), incoming, needs, call.allocator());
  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(stack.spec(), stack.layers(), stack.tokens());
    pass.run([&](const Layer& layer, const LayerGradients& gradients) {
      cpu::backward(layer, gradients, threads);
    });
  }
  return call.results;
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

void add_direct_calls(py::module_& module) {
  add_fast_call<forward<false>, kLeastArguments, kForwardArguments>(module, "forward_directly");
  add_fast_call<forward<true>, kLeastArguments, kForwardArguments>(module, "forward_rounding");
  add_fast_call<backward<false>, kBackwardArguments>(module, "backward_directly");
  add_fast_call<backward<true>, kBackwardArguments>(module, "backward_rounding");
}

}  // namespace fused_rnn::binding
