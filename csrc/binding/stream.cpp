#include "binding/stream.h"

namespace fused_rnn::binding {

Stream::Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::object& h,
               const py::object& c)
    : tensors_(py::make_tuple(weights, h, c)) {
  const Array state = plain_tensor(h);
  if (!read_weights(weights, weights_) || weights_.empty() || weights_[0].dim() != 2 || state.dim() != 3 ||
      state.empty()) {
    fail("a Stream needs plain CPU tensors");
  }
  if (flags & ~(kBias | kProjection | kPeepholes | kLayerNorm)) fail("a Stream cannot have flags ", flags);
  batch_ = state.sizes[1];
  arguments_ = {.weights = weights_,
                .cell = cell,
                .flags = flags,
                .h0 = state,
                .c0 = plain_tensor(c),
                .zoneout = zoneout};
  if (state.element == Element::float32 && weights_[0].element == Element::bfloat16)
    arguments_.weight_element = Element::bfloat16;
  // Each call gives its own input.
  int64_t sizes[] = {1, batch_, weights_[0].sizes[1]};
  const int64_t strides[] = {0, 0, 1};
  Arguments arguments = arguments_;
  arguments.input = {true, state.data, state.element, kHost, sizes, strides};
  const Stack stack(arguments);
  spec_ = stack.spec(), layers_ = stack.layers();

  // A longer chunk repays packing the weights again, for a plan of its own.
  const int64_t short_steps = std::clamp<int64_t>(256 / batch_, 1, 32);
  const int64_t bytes = short_steps * batch_ * spec_.output_size * size_of(spec_.dtype);
  const Buffers buffers = buffers_for(arena_.allocate(bytes), arena_.allocate(bytes));
  prepared_.emplace_back(stack.forward_layers(buffers, 0));
  sizes[0] = short_steps;
  if (short_steps > 1) prepared_.emplace_back(Stack(arguments).forward_layers(buffers, 0));
}

Buffers Stream::buffers_for(void* output, void* spare) const {
  Buffers buffers{.spare = spare};
  buffers.results.arrays[kOutput].data = output;
  buffers.results.arrays[kFinalH] = arguments_.h0;
  buffers.results.arrays[kFinalC] = arguments_.c0;
  return buffers;
}

py::object Stream::call(py::handle given) {
  int64_t strides[3];
  Array input = plain_tensor(given);
  const bool is_tensor = bool(input);
  if (!is_tensor) input = plain_ndarray(given, strides);
  const int64_t dim = input.dim();
  if (dim < 2 || dim > 3 || input.element != Element(spec_.dtype) || input.sizes[dim - 2] != batch_ ||
      input.sizes[dim - 1] != spec_.input_size || input.empty() ||
      (input.strides[dim - 1] != 1 && spec_.input_size > 1)) {
    return py::none();
  }
  const int64_t steps = dim == 3 ? input.sizes[0] : 1;
  const Shape shape = dim == 3 ? Shape{steps, batch_, spec_.output_size} : Shape{batch_, spec_.output_size};
  const auto allocate = [&](Array& array) {
    return is_tensor ? new_tensor(given, shape, array) : new_ndarray(shape, input.element, array);
  };
  Array output, spare;
  py::object result = allocate(output), between_layers;
  const auto prepared = std::ranges::lower_bound(prepared_, steps, {}, &cpu::PreparedStack::most_steps);
  if (prepared == prepared_.end() && layers_ > 1) between_layers = allocate(spare);

  if (running_) fail("this Stream is running in another thread; give each thread its own");
  running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> stop(&running_, [](bool* flag) { *flag = false; });
  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(spec_, layers_, steps * batch_);
    prepared != prepared_.end() ? prepared->run(input.over_time(), steps, output.data, threads)
                                : run_chunk(input, buffers_for(output.data, spare.data), threads);
  }
  return result;
}

void Stream::run_chunk(const Array& chunk, const Buffers& buffers, int threads) const {
  Arguments arguments = arguments_;
  arguments.input = chunk;
  cpu::forward(Stack(arguments).forward_layers(buffers, 0), threads);
}

}  // namespace fused_rnn::binding
