#include "binding/stack.h"

#include <bit>

namespace fused_rnn::binding {
namespace {

// A weight's name in the module, printed only if a check fails.
struct WeightName {
  int which, direction;
  int64_t layer;  // negative in a Cell class
};

std::ostream& operator<<(std::ostream& out, const WeightName& name) {
  const char* stems[] = {"weight_ih", "weight_hh",  "bias_ih",    "bias_hh",   "weight_hr",
                         "weight_ch", "ln_gain_ih", "ln_gain_hh", "ln_gain_c", "ln_shift_c"};
  out << stems[name.which];
  return name.layer < 0 ? out : out << "_l" << name.layer << (name.direction ? "_reverse" : "");
}

}  // namespace

Spec make_spec(int64_t cell, int64_t flags, DType dtype, int64_t input_size, int64_t hidden_size,
               int64_t output_size) {
  if (cell < 0 || cell > int(CellKind::gru_reset_before)) fail("unknown cell ", cell);
  if (flags & ~kAllFlags) fail("unknown flags ", flags, "; was this program exported by a later version?");
  const Spec spec{.cell = CellKind(cell),
                  .dtype = dtype,
                  .directions = flags & kBidirectional ? 2 : 1,
                  .input_size = input_size,
                  .hidden_size = hidden_size,
                  .output_size = output_size,
                  .bias = bool(flags & kBias),
                  .projection = bool(flags & kProjection),
                  .peephole = bool(flags & kPeepholes),
                  .layer_norm = bool(flags & kLayerNorm)};
  if (spec.cell != CellKind::lstm) {
    if (spec.projection || spec.peephole) fail("only an LSTM has a projection or peepholes");
    if (spec.layer_norm && spec.cell != CellKind::gru)
      fail("layer norm needs an LSTM, or a GRU with reset_after");
  }
  return spec;
}

SavedSizes::SavedSizes(const Spec& spec, int64_t flags, int64_t layers, int64_t record_bytes)
    : directions(layers * spec.directions), inner_layers(layers - 1) {
  const int64_t state = checkpoint_width(spec, traits_of(spec));
  record = flags & kRecompute ? 0 : record_bytes;
  checkpoint = flags & kRecompute ? state * size_of(real_of(spec.dtype)) : 0;
  output = spec.directions * spec.output_size * size_of(spec.dtype);
}

Stack::Stack(const Arguments& arguments) : arguments_(arguments) {
  if (!arguments.input.is_real()) fail("the input must be float32, float64, bfloat16 or float16");
  if (!(arguments.zoneout >= 0 && arguments.zoneout <= 1)) {
    fail("zoneout must lie between 0 and 1, but is ", arguments.zoneout);
  }
  check_weights();
  check_sequence();
  check_states();
}

Spec Stack::spec_of(int64_t index) const {
  Spec spec = spec_;
  if (index > 0) spec.input_size = spec.directions * spec.output_size;
  return spec;
}

void Stack::check_weights() {
  const std::span<const Array> weights = arguments_.weights;
  const Array& input = arguments_.input;
  if (weights.size() < 2 || weights[kWeightIh].dim() != 2 || weights[kWeightHh].dim() != 2) {
    fail("the weights must start with the matrices weight_ih and weight_hh");
  }
  const int64_t output_size = weights[kWeightHh].sizes[1];
  spec_ = make_spec(arguments_.cell, arguments_.flags, input.dtype(), weights[kWeightIh].sizes[1],
                    output_size, output_size);
  traits_ = traits_of(spec_);
  if (spec_.projection) spec_.hidden_size = weights[kWeightHh].sizes[0] / traits_.gates;
  if (spec_.input_size < 1 || spec_.hidden_size < 1 || output_size < 1) fail("the weights must not be empty");
  if (output_size > spec_.hidden_size) fail("the projection must not be wider than the hidden state");

  for (int which = 0; which < kWeightCount; ++which) {
    if (weight_shape(spec_, traits_, which).rows > 0) present_weights_ |= 1 << which;
  }
  const size_t per_layer = spec_.directions * std::popcount(present_weights_);
  if (weights.size() % per_layer != 0) {
    fail("these options take ", per_layer, " weights for each layer, but there are ", weights.size());
  }
  layers_ = weights.size() / per_layer;
  for (int64_t index = 0; index < layers_; ++index) {
    const Spec spec = spec_of(index);
    for_weights(index, [&](int direction, int which, int64_t position) {
      const WeightShape shape = weight_shape(spec, traits_, which);
      expect(weights[position], WeightName{which, direction, has(kSingleStep) ? -1 : index},
             shape.is_matrix ? Shape{shape.rows, shape.columns} : Shape{shape.columns},
             arguments_.weight_element.value_or(input.element), input.device);
    });
  }
}

void Stack::check_sequence() {
  const Arguments& given = arguments_;
  const Array &input = given.input, &batch_sizes = given.batch_sizes;
  const int64_t dim = batch_sizes || has(kSingleStep) ? 2 : 3;
  if (input.dim() != dim) fail("input must have ", dim, " dimensions, got ", input.dim());
  if (input.sizes.back() != spec_.input_size) {
    fail("input.size(-1) must be equal to input_size. Expected ", spec_.input_size, ", got ",
         input.sizes.back());
  }
  expect(input, "the input", input.sizes, input.element, input.device);
  if (batch_sizes && (given.lengths || given.reset || has(kReturnStates))) {
    fail("packed input excludes lengths, reset and return_states");
  }
  if (has(kSingleStep) && (layers_ > 1 || has(kBidirectional) || has(kReturnStates) || batch_sizes)) {
    fail("a single step takes one layer, one direction and plain input, and returns only the state");
  }

  if (batch_sizes && batch_sizes.dim() != 1)
    fail("batch_sizes must have 1 dimension, got ", batch_sizes.dim());
  sequence_.steps = batch_sizes ? batch_sizes.sizes[0] : dim == 3 ? input.sizes[0] : 1;
  if (sequence_.steps == 0) fail("Expected sequence length to be larger than 0 in RNN");
  if (batch_sizes) {
    expect(batch_sizes, "batch_sizes", batch_sizes.sizes, Element::int64, kHost);
    const int64_t* sizes = sequence_.batch_sizes = static_cast<const int64_t*>(batch_sizes.data);
    for (int64_t t = 0; t < sequence_.steps; ++t) {
      if (sizes[t] < 1 || (t > 0 && sizes[t] > sizes[t - 1])) {
        fail("batch_sizes must be positive and must not increase, but batch_sizes[", t, "] is ", sizes[t]);
      }
      if (__builtin_add_overflow(sequence_.tokens, sizes[t], &sequence_.tokens)) fail("batch_sizes overflow");
    }
    if (sequence_.tokens != input.sizes[0]) {
      fail("batch_sizes add up to ", sequence_.tokens, ", but the packed input has ", input.sizes[0],
           " rows");
    }
    sequence_.batch = sizes[0];
  } else {
    sequence_.batch = input.sizes[dim - 2];
    sequence_.tokens = sequence_.steps * sequence_.batch;
  }
  expect(given.lengths, "lengths", Shape{sequence_.batch}, Element::int64, input.device);
  expect(given.reset, "reset", Shape{sequence_.steps, sequence_.batch}, Element::boolean, input.device);
  sequence_.lengths = static_cast<const int64_t*>(given.lengths.data);
  sequence_.reset = static_cast<const uint8_t*>(given.reset.data);
}

void Stack::check_states() const {
  const Arguments& given = arguments_;
  const int64_t count = layers_ * spec_.directions;
  expect_result(given.h0, "the initial h", kFinalH);
  expect_result(given.c0, "the initial c", kFinalC);
  expect(given.dropout_mask, "dropout_mask", Shape{count, sequence_.batch, spec_.output_size},
         Element(real_of(spec_.dtype)), given.input.device);
  expect(given.zoneout_seeds, "zoneout_seeds", Shape{count}, Element::int64, given.input.device);
}

// States and gradients may have any dtype that is computed as the input's is.
void Stack::expect_result(const Array& array, const char* name, Result result) const {
  if (!array) return;
  if (!returns(result)) fail(name, " was given, but this call has no such tensor");
  const bool alike = array.is_real() && real_of(array.dtype()) == real_of(spec_.dtype);
  expect(array, name, shape_of(result), alike ? array.element : arguments_.input.element,
         arguments_.input.device);
}

bool Stack::returns(Result result) const {
  if ((result == kFinalC || result == kStatesC) && !traits_.has_c) return false;
  return result == kOutput ? !has(kSingleStep) : result < kStatesH || has(kReturnStates);
}

Shape Stack::shape_of(Result result) const {
  const int64_t steps = sequence_.steps, batch = sequence_.batch, count = layers_ * spec_.directions;
  if (result == kOutput) {
    const int64_t width = spec_.directions * spec_.output_size;
    return sequence_.batch_sizes ? Shape{sequence_.tokens, width} : Shape{steps, batch, width};
  }
  const int64_t width = result == kFinalC || result == kStatesC ? spec_.hidden_size : spec_.output_size;
  if (has(kSingleStep)) return {batch, width};
  return result >= kStatesH ? Shape{steps, count, batch, width} : Shape{count, batch, width};
}

int64_t Stack::bytes_per_direction(const SavedSizes& sizes) const {
  return sequence_.tokens * sizes.record +
         ceil_div(sequence_.steps, kCheckpointSteps) * sequence_.batch * sizes.checkpoint;
}

int64_t Stack::saved_bytes(int64_t record_bytes) const {
  const SavedSizes sizes(spec_, arguments_.flags, layers_, record_bytes);
  if (double(sequence_.tokens) * (sizes.per_token() + sizes.per_checkpoint_row()) > 0x1p58) {
    fail("can't allocate memory for ", sequence_.tokens, " tokens");
  }
  return sizes.directions * bytes_per_direction(sizes) + sizes.inner_layers * sequence_.tokens * sizes.output;
}

View Stack::as_output(void* data) const {
  const int64_t width = spec_.directions * spec_.output_size;
  return {data, spec_.dtype, sequence_.batch_sizes ? 0 : sequence_.batch * width, width, 1};
}

View Stack::state(const Array& array, int64_t index, int direction) const {
  View view = array.rows();
  if (array.dim() == 4) view.step_stride = array.strides[0];
  return array.dim() < 3
             ? view
             : view.shifted((index * spec_.directions + direction) * array.strides[array.dim() - 3]);
}

View Stack::saved_output(int64_t index, void* saved, int64_t record_bytes) const {
  const SavedSizes sizes(spec_, arguments_.flags, layers_, record_bytes);
  return as_output(static_cast<char*>(saved) + sizes.directions * bytes_per_direction(sizes) +
                   index * sequence_.tokens * sizes.output);
}

Layer Stack::layer(int64_t index, const View& input, void* saved, int64_t record_bytes) const {
  const Arguments& given = arguments_;
  Layer layer{.spec = spec_of(index),
              .sequence = sequence_,
              .input = input,
              .zoneout = given.zoneout,
              .saving = !saved            ? Saving::nothing
                        : has(kRecompute) ? Saving::checkpoints
                                          : Saving::records,
              .allow_tf32 = has(kAllowTf32)};
  for_weights(index, [&](int direction, int which, int64_t position) {
    const Array& weight = given.weights[position];
    layer.directions[direction].weights[which] = {weight.data, weight.dtype(), 0, weight.sizes.back(), 1};
  });
  for (int d = 0; d < spec_.directions; ++d) {
    Direction& direction = layer.directions[d];
    const int64_t number = index * spec_.directions + d;
    direction.h0 = state(given.h0, index, d);
    direction.c0 = state(given.c0, index, d);
    direction.dropout_mask = state(given.dropout_mask, index, d);
    direction.dropout_mask.unit_stride = 1;  // a contiguous axis of size 1 may claim any stride
    if (given.zoneout_seeds)
      direction.zoneout_seed = static_cast<const int64_t*>(given.zoneout_seeds.data) + number;
    if (saved) {
      const SavedSizes sizes(spec_, given.flags, layers_, record_bytes);
      direction.saved = static_cast<char*>(saved) + number * bytes_per_direction(sizes);
    }
  }
  return layer;
}

Layer Stack::forward_layer(int64_t index, const Buffers& buffers, int64_t record_bytes) const {
  const auto output_of = [&](int64_t number) {
    const int64_t above = layers_ - 1 - number;
    if (above && buffers.saved) return saved_output(number, buffers.saved, record_bytes);
    return as_output(above % 2 ? buffers.spare : buffers.results.arrays[kOutput].data);
  };
  Layer result =
      layer(index, index ? output_of(index - 1) : arguments_.input.over_time(), buffers.saved, record_bytes);
  for (int direction = 0; direction < spec_.directions; ++direction) {
    place_results(result.directions[direction], index, direction, output_of(index), buffers.results);
  }
  return result;
}

std::vector<Layer> Stack::forward_layers(const Buffers& buffers, int64_t record_bytes) const {
  std::vector<Layer> all;
  all.reserve(layers_);
  for (int64_t index = 0; index < layers_ && !empty(); ++index)
    all.push_back(forward_layer(index, buffers, record_bytes));
  return all;
}

}  // namespace fused_rnn::binding
