// The native half of fused_rnn.Stream.
#include "binding/python/entries.h"
#include "binding/stack.h"
#include "cpu/passes/prepared_stack.h"

namespace fused_rnn::binding {
namespace {

class Stream {
 public:
  // Calls update the (L, B, size) states in place, and their dtype is the frames'. The caller lets nobody
  // else have these tensors, so nothing resizes their storages or moves them to shared memory.
  Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::tuple& states);

  // The output for a frame or a chunk. None, with nothing changed, unless it is a plain array that fits.
  py::object step(py::handle input);

 private:
  Buffers buffers_for(void* output, void* spare) const;
  std::vector<Layer> layers_for(const Array& chunk, const Buffers& buffers) const;

  TensorReader reader_;
  std::vector<Array> weights_;
  Arguments arguments_;
  Spec spec_;
  int64_t batch_, layers_;
  cpu::Arena arena_;
  std::deque<cpu::PreparedStack> prepared_;  // for frames, and for short chunks
  bool running_ = false;                     // guarded by the GIL
};

Stream::Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::tuple& states)
    : arguments_{.cell = cell, .flags = flags, .zoneout = zoneout} {
  bool readable =
      reader_.read_weights(weights, weights_) && !weights_.empty() && states.size() <= kMostStates;
  for (size_t s = 0; readable && s < states.size(); ++s)
    readable = bool(arguments_.initial[s] = reader_.read(states[s]));
  const Array& h = arguments_.initial[kH];
  if (!readable || h.dim() != 3 || h.empty()) fail("a Stream needs plain CPU tensors");
  if (flags & ~(kBias | kProjection | kPeepholes | kLayerNorm)) fail("a Stream cannot have flags ", flags);
  batch_ = h.shape[1];
  arguments_.weights = weights_;
  if (h.element == Element::float32 && weights_[0].element == Element::bfloat16)
    arguments_.weight_element = Element::bfloat16;

  // Each call gives its own input. A longer chunk repays packing the weights again, for a plan of its own.
  const int64_t short_steps = std::clamp<int64_t>(256 / batch_, 1, 32);
  const auto chunk = [&](int64_t steps) {
    return Array::dense({steps, batch_, weights_[0].shape[1]}, h.element, kHost);
  };
  arguments_.input = chunk(1);
  const Stack stack(arguments_);
  spec_ = stack.spec(), layers_ = stack.layers();
  const int64_t bytes = short_steps * batch_ * spec_.output_size * size_of(spec_.dtype);
  const Buffers buffers = buffers_for(arena_.allocate(bytes), arena_.allocate(bytes));
  prepared_.emplace_back(layers_for(chunk(1), buffers));
  if (short_steps > 1) prepared_.emplace_back(layers_for(chunk(short_steps), buffers));
}

Buffers Stream::buffers_for(void* output, void* spare) const {
  Buffers buffers{.spare = spare};
  buffers.results.arrays[kOutput].data = output;
  std::ranges::copy(arguments_.initial, buffers.results.arrays + kFinal);
  return buffers;
}

std::vector<Layer> Stream::layers_for(const Array& chunk, const Buffers& buffers) const {
  Arguments arguments = arguments_;
  arguments.input = chunk;
  return Stack(arguments).forward_layers(buffers);
}

py::object Stream::step(py::handle given) {
  py::object storage;
  const bool is_tensor = is_plain(given.ptr());
  const Array input = is_tensor ? read_tensor(given, storage) : read_ndarray(given);
  const int dim = input.dim();
  if (!input || dim < 2 || dim > 3 || input.element != Element(spec_.dtype) ||
      input.shape[dim - 2] != batch_ || input.shape[dim - 1] != spec_.input_size || input.empty() ||
      (input.strides[dim - 1] != 1 && spec_.input_size > 1)) {
    return py::none();
  }
  const int64_t steps = dim == 3 ? input.shape[0] : 1;
  Shape shape = input.shape;
  shape.sizes[dim - 1] = spec_.output_size;
  const Array like = Array::dense(shape, input.element, kHost);
  py::object result, between_layers;
  const auto allocate = is_tensor ? new_fixed_tensor : new_ndarray;
  const auto prepared = std::ranges::lower_bound(prepared_, steps, {}, &cpu::PreparedStack::most_steps);
  void* output = allocate(like, result);
  void* spare = prepared == prepared_.end() && layers_ > 1 ? allocate(like, between_layers) : nullptr;

  if (running_) fail("this Stream is running in another thread; give each thread its own");
  running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> stop(&running_, [](bool* flag) { *flag = false; });
  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(spec_, layers_, steps * batch_);
    prepared != prepared_.end() ? prepared->run(input.over_time(), steps, output, threads)
                                : cpu::forward(layers_for(input, buffers_for(output, spare)), threads);
  }
  return result;
}

constexpr const char* kCapsuleName = "fused_rnn.Stream";

py::capsule open_stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout,
                        const py::tuple& states) {
  return {new Stream(weights, cell, flags, zoneout, states), kCapsuleName,
          [](void* stream) { delete static_cast<Stream*>(stream); }};
}

// (what open_stream returned, frame)
py::object step_stream(Objects given) {
  void* stream = PyCapsule_GetPointer(given[0], kCapsuleName);
  if (!stream) throw py::error_already_set();
  return static_cast<Stream*>(stream)->step(given[1]);
}

}  // namespace

void add_stream(py::module_& module) {
  module.def("open_stream", open_stream);
  add_fast_call<step_stream, 2>(module, "step_stream");
}

}  // namespace fused_rnn::binding
