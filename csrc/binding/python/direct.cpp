// The ops on plain CPU tensors, called straight from Python with a `Call` of _ops/call.py.
#include "binding/python/entries.h"
#include "binding/stack_backward.h"
#include "cpu/passes/passes.h"

namespace fused_rnn::binding {
namespace {

struct PythonCall {
  PyObject *input, *weights, *cell, *flags, *state;
  PyObject *batch_sizes, *lengths, *reset, *dropout_mask, *zoneout_seeds, *zoneout;

  static PythonCall of(py::handle call) {
    const Objects f = items_of(call);
    if (f.size() != 11 || !PyTuple_Check(call.ptr()) || !PyTuple_Check(f[4])) fail("expected a Call");
    return {f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10]};
  }
};

// The arguments that both ops take, and the tensors that they allocate.
class DirectCall {
 public:
  // False where it must be the op.
  bool read(const PythonCall& call, bool rounds_weights) {
    arguments.cell = py::handle(call.cell).cast<int64_t>();
    arguments.flags = py::handle(call.flags).cast<int64_t>();
    arguments.zoneout = py::handle(call.zoneout).cast<double>();
    if (!(arguments.input = reader.read(call.input)) || arguments.input.empty()) return false;
    if (!reader.read_weights(call.weights, weights_) || (rounds_weights && !leave_rounding_to_kernels()))
      return false;
    if (arguments.flags & kBidirectional && !lie_alike(weights_)) return false;
    arguments.weights = weights_;
    const auto contiguous = [&](PyObject* given, Array& array) {
      return reader.read_optional(given, array) && array.contiguous();
    };
    return read_all(call.state, arguments.initial) && contiguous(call.batch_sizes, arguments.batch_sizes) &&
           contiguous(call.lengths, arguments.lengths) && contiguous(call.reset, arguments.reset) &&
           contiguous(call.dropout_mask, arguments.dropout_mask) &&
           contiguous(call.zoneout_seeds, arguments.zoneout_seeds);
  }

  bool read_all(py::handle tuple, std::span<Array> arrays) {
    const Objects given = items_of(tuple);
    bool readable = PyTuple_Check(tuple.ptr()) && given.size() <= arrays.size();
    for (size_t i = 0; readable && i < given.size(); ++i)
      readable = reader.read_optional(given[i], arrays[i]);
    return readable;
  }

  auto allocator() {
    return [this](const Array& like, bool is_result) -> void* {
      // Between small layers, a tensor would cost more than their steps.
      if (!is_result && like.bytes() <= int64_t(sizeof scratch_) && !std::exchange(scratch_taken_, true))
        return scratch_;
      py::object tensor;
      void* data = new_tensor(like, tensor);
      is_result ? results.append(tensor) : temporaries_.push_back(tensor);
      return data;
    };
  }

  TensorReader reader;
  Arguments arguments;
  py::list results;

 private:
  bool leave_rounding_to_kernels() {
    arguments.weight_element = Element::float32;
    return arguments.input.element == Element::bfloat16 && cpu::rounds_float_weights() &&
           std::ranges::all_of(weights_,
                               [](const Array& weight) { return weight.element == Element::float32; });
  }

  std::vector<Array> weights_;
  std::vector<py::object> temporaries_;
  bool scratch_taken_ = false;
  alignas(64) char scratch_[8 << 10];
};

// (call, rounds_weights, more flags): the op's results, or None where it must be the op. With rounds_weights,
// float32 weights beside a bfloat16 input are read as if they had been cast.
py::object forward(Objects given) {
  DirectCall call;
  if (!call.read(PythonCall::of(given[0]), given[1] == Py_True)) return py::none();
  call.arguments.flags |= py::handle(given[2]).cast<int64_t>();
  const Stack stack(call.arguments);
  const Buffers buffers = stack.allocate(call.allocator());
  const int threads = pool_size();
  if (const ReleaseGilIfLong release(stack.spec(), stack.layers(), stack.tokens()); stack.layers() > 1) {
    cpu::forward(stack.forward_layers(buffers), threads);
  } else {
    const Layer layer = stack.forward_layer(0, buffers);  // a small step would notice the heap
    cpu::forward({&layer, 1}, threads);
  }
  return call.results;
}

// (call, rounds_weights, saved, the results' gradients, needs): likewise.
py::object backward(Objects given) {
  DirectCall call;
  Results incoming;
  if (!call.read(PythonCall::of(given[0]), given[1] == Py_True)) return py::none();
  const Array saved = call.reader.read(given[2]);
  if (!saved || !saved.contiguous() || !is_aligned(saved) || !call.read_all(given[3], incoming.arrays))
    return py::none();
  std::vector<int64_t> needs;
  for (PyObject* need : items_of(given[4])) needs.push_back(need == Py_True);
  const Stack stack(call.arguments);
  const StackBackward pass(stack, saved, incoming, needs, call.allocator(), true);
  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(stack.spec(), stack.layers(), stack.tokens());
    pass.run([&](const Layer& layer, const LayerGradients& gradients) {
      cpu::backward(layer, gradients, threads);
    });
  }
  return call.results;
}

// (call): whether its input, weights and states are all of the classes Tensor and Parameter.
py::object has_plain_operands(Objects given) {
  const PythonCall call = PythonCall::of(given[0]);
  const auto all_plain = [](PyObject* tensors) {
    return std::ranges::all_of(items_of(tensors),
                               [](PyObject* tensor) { return tensor == Py_None || is_plain(tensor); });
  };
  return py::bool_(is_plain(call.input) && all_plain(call.weights) && all_plain(call.state));
}

py::object overruns(Objects given) { return py::bool_(overruns_storage(given[0])); }

}  // namespace

void add_direct_calls(py::module_& module) {
  add_fast_call<forward, 3>(module, "forward");
  add_fast_call<backward, 5>(module, "backward");
  add_fast_call<overruns, 1>(module, "overruns_storage");
  add_fast_call<has_plain_operands, 1>(module, "has_plain_operands");
}

}  // namespace fused_rnn::binding
