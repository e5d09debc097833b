// The native half of fused_rnn.Stream.
#include <cstring>

#include "binding/python/entries.h"
#include "binding/stack.h"
#include "cpu/passes/prepared_stack.h"

namespace fused_rnn::binding {
namespace {

Array with_one_step(Array frame) {
  frame.strides[2] = frame.strides[1], frame.strides[1] = frame.strides[0];
  frame.shape = {1, frame.shape[0], frame.shape[1]};
  return frame;
}

class Stream {
 public:
  // Calls update the (L, B, size) states in place, and their dtype is the frames'. The caller lets nobody
  // else have these tensors, so nothing resizes their storages or moves them to shared memory.
  Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::tuple& states);

  // The output for a frame or a chunk of all rows, or of those in `rows`. None, with nothing changed, unless
  // the input is a plain array that fits, and `rows` is None or what `choose` takes.
  py::object step(py::handle input, py::handle rows);

 private:
  // A few rows have their own prepared layers. Beside the work of more, planning is little.
  static constexpr int64_t kMostPreparedRows = 32;

  bool choose(py::handle rows);
  std::vector<Layer> layers_for(const Array& chunk, bool chosen, void* output, void* spare) const;
  std::vector<Layer> layers_to_prepare(int64_t steps, int64_t rows, bool chosen) const;
  cpu::PreparedStack* prepared_for(int64_t steps, bool chosen);
  void move_chosen_states(bool back) const;

  TensorReader reader_;
  std::vector<Array> weights_;
  Arguments arguments_;
  Spec spec_;
  int64_t batch_, layers_;
  cpu::Arena arena_;
  void* between_layers_[2];
  std::deque<cpu::PreparedStack> prepared_;  // for frames, and for short chunks
  bool running_ = false;                     // guarded by the GIL

  std::vector<int64_t> chosen_;
  std::vector<char> is_chosen_;
  char* chosen_states_[kMostStates] = {};                               // (L, chosen rows, size)
  std::vector<std::optional<cpu::PreparedStack>> prepared_for_chosen_;  // a frame of each number of rows
};

Stream::Stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout, const py::tuple& states)
    : arguments_{.cell = cell, .flags = flags, .zoneout = zoneout} {
  bool readable =
      reader_.read_weights(weights, weights_) && !weights_.empty() && states.size() <= kMostStates;
  for (size_t s = 0; readable && s < states.size(); ++s)
    readable = bool(arguments_.initial[s] = reader_.read(states[s]));
  const Array& h = arguments_.initial[kH];
  if (!readable || h.dim() != 3 || h.empty() || !h.contiguous() || !arguments_.initial[kC].contiguous())
    fail("a Stream needs plain CPU tensors");
  if (flags & ~(kBias | kProjection | kPeepholes | kLayerNorm)) fail("a Stream cannot have flags ", flags);
  batch_ = h.shape[1];
  arguments_.weights = weights_;
  if (h.element == Element::float32 && weights_[0].element == Element::bfloat16)
    arguments_.weight_element = Element::bfloat16;

  // Each call gives its own input. A longer chunk repays a plan of its own.
  const int64_t short_steps = std::clamp<int64_t>(256 / batch_, 1, 32);
  arguments_.input = Array::dense({1, batch_, weights_[0].shape[1]}, h.element, kHost);
  const Stack stack(arguments_);
  spec_ = stack.spec(), layers_ = stack.layers();
  for (void*& buffer : between_layers_)
    buffer = arena_.allocate(short_steps * batch_ * spec_.output_size * size_of(spec_.dtype));
  prepared_.emplace_back(layers_to_prepare(1, batch_, false));
  if (short_steps > 1) prepared_.emplace_back(layers_to_prepare(short_steps, batch_, false));
}

std::vector<Layer> Stream::layers_for(const Array& chunk, bool chosen, void* output, void* spare) const {
  Arguments arguments = arguments_;
  arguments.input = chunk;
  Buffers buffers{.spare = spare};
  buffers.results.arrays[kOutput].data = output;
  for (int s = 0; s < kMostStates; ++s) {
    Array& state = arguments.initial[s];
    if (state && chosen) {
      state = Array::dense({layers_, chunk.shape[1], state.shape[2]}, state.element, kHost);
      state.data = chosen_states_[s];
    }
    buffers.results.arrays[kFinal + s] = state;
  }
  return Stack(arguments).forward_layers(buffers);
}

std::vector<Layer> Stream::layers_to_prepare(int64_t steps, int64_t rows, bool chosen) const {
  const Array chunk = Array::dense({steps, rows, spec_.input_size}, Element(spec_.dtype), kHost);
  return layers_for(chunk, chosen, between_layers_[0], between_layers_[1]);
}

cpu::PreparedStack* Stream::prepared_for(int64_t steps, bool chosen) {
  if (!chosen) {
    const auto found = std::ranges::lower_bound(prepared_, steps, {}, &cpu::PreparedStack::most_steps);
    return found == prepared_.end() ? nullptr : &*found;
  }
  const int64_t rows = chosen_.size();
  if (rows > kMostPreparedRows || steps > 1) return nullptr;
  std::optional<cpu::PreparedStack>& prepared = prepared_for_chosen_[rows - 1];
  if (!prepared) prepared.emplace(layers_to_prepare(1, rows, true));
  return &*prepared;
}

// Takes a list or a tuple of ints, or a vector of int64 or bool, that names some rows once each.
bool Stream::choose(py::handle rows) {
  if (is_chosen_.empty()) {
    for (int s = 0; s < kMostStates && arguments_.initial[s]; ++s)
      chosen_states_[s] = arena_.allocate(arguments_.initial[s].bytes());
    prepared_for_chosen_ =
        std::vector<std::optional<cpu::PreparedStack>>(std::min(batch_, kMostPreparedRows));
    is_chosen_.resize(batch_);
  }
  for (const int64_t row : chosen_) is_chosen_[row] = false;
  chosen_.clear();
  const auto add = [&](int64_t row) {
    if (row < 0 || row >= batch_ || is_chosen_[row]) return false;
    chosen_.push_back(row), is_chosen_[row] = true;
    return true;
  };
  if (PyList_CheckExact(rows.ptr()) || PyTuple_CheckExact(rows.ptr())) {
    return std::ranges::all_of(items_of(rows), [&](PyObject* item) {
      int overflow;
      return PyLong_CheckExact(item) && add(PyLong_AsLongLongAndOverflow(item, &overflow));
    });
  }
  py::object storage;
  const Array array = is_plain(rows.ptr()) ? read_tensor(rows, storage) : read_ndarray(rows);
  const bool is_mask = array.element == Element::boolean;
  if (!array || array.dim() != 1 || (is_mask ? array.shape[0] != batch_ : array.element != Element::int64))
    return false;
  for (int64_t i = 0; i < array.shape[0]; ++i) {
    const int64_t at = i * array.strides[0];
    if (is_mask ? static_cast<const char*>(array.data)[at] && !add(i)
                : !add(static_cast<const int64_t*>(array.data)[at]))
      return false;
  }
  return true;
}

void Stream::move_chosen_states(bool back) const {
  for (int s = 0; s < kMostStates && arguments_.initial[s]; ++s) {
    const int64_t bytes = spec_.width_of(s) * size_of(spec_.dtype);
    char *all = static_cast<char*>(arguments_.initial[s].data), *next = chosen_states_[s];
    for (int64_t layer = 0; layer < layers_; ++layer, all += batch_ * bytes) {
      for (const int64_t row : chosen_) {
        back ? std::memcpy(all + row * bytes, next, bytes) : std::memcpy(next, all + row * bytes, bytes);
        next += bytes;
      }
    }
  }
}

py::object Stream::step(py::handle given, py::handle rows) {
  if (running_) fail("this Stream is running in another thread; give each thread its own");
  running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> stop(&running_, [](bool* flag) { *flag = false; });

  const bool chosen = !rows.is_none();
  if (chosen && !choose(rows)) return py::none();
  const int64_t batch = chosen ? chosen_.size() : batch_;
  py::object storage;
  const bool is_tensor = is_plain(given.ptr());
  Array input = is_tensor ? read_tensor(given, storage) : read_ndarray(given);
  const int dim = input.dim();
  if (!input || dim < 2 || dim > 3 || input.element != Element(spec_.dtype) ||
      input.shape[dim - 2] != batch || input.shape[dim - 1] != spec_.input_size || input.empty() ||
      (input.strides[dim - 1] != 1 && spec_.input_size > 1)) {
    return py::none();
  }
  const int64_t steps = dim == 3 ? input.shape[0] : 1;
  Shape shape = input.shape;
  shape.sizes[dim - 1] = spec_.output_size;
  const Array like = Array::dense(shape, input.element, kHost);
  py::object result, between_layers;
  const auto allocate = is_tensor ? new_fixed_tensor : new_ndarray;
  cpu::PreparedStack* prepared = prepared_for(steps, chosen);
  void* output = allocate(like, result);
  void* spare = !prepared && layers_ > 1 ? allocate(like, between_layers) : nullptr;

  const int threads = pool_size();
  {
    const ReleaseGilIfLong release(spec_, layers_, steps * batch);
    if (chosen) move_chosen_states(false);
    if (prepared) {
      prepared->run(input.over_time(), steps, output, threads);
    } else {
      if (dim == 2) input = with_one_step(input);
      cpu::forward(layers_for(input, chosen, output, spare), threads);
    }
    if (chosen) move_chosen_states(true);
  }
  return result;
}

constexpr const char* kCapsuleName = "fused_rnn.Stream";

py::capsule open_stream(const py::tuple& weights, int64_t cell, int64_t flags, double zoneout,
                        const py::tuple& states) {
  return {new Stream(weights, cell, flags, zoneout, states), kCapsuleName,
          [](void* stream) { delete static_cast<Stream*>(stream); }};
}

// (what open_stream returned, frame, rows)
py::object step_stream(Objects given) {
  void* stream = PyCapsule_GetPointer(given[0], kCapsuleName);
  if (!stream) throw py::error_already_set();
  return static_cast<Stream*>(stream)->step(given[1], given[2]);
}

}  // namespace

void add_stream(py::module_& module) {
  module.def("open_stream", open_stream);
  add_fast_call<step_stream, 3>(module, "step_stream");
}

}  // namespace fused_rnn::binding
