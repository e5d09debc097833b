// Checks every shape, dtype and device of a call.
#include <bit>

#include "binding/stack.h"
#include "cpu/products/packed_matrix.h"

namespace fused_rnn::binding {
namespace {

// A weight's name in the module, printed only if a check fails.
struct WeightName {
  int which, direction;
  int64_t layer;  // negative in a Cell class
};

std::ostream& operator<<(std::ostream& out, const WeightName& name) {
  out << kWeights[name.which].name;
  return name.layer < 0 ? out : out << "_l" << name.layer << (name.direction ? "_reverse" : "");
}

}  // namespace

Spec make_spec(int64_t cell, int64_t flags, DType dtype, int64_t input_size, int64_t hidden_size,
               int64_t output_size) {
  const char* const hint = "; was this program exported by a later version?";
  if (flags & ~kAllFlags) fail("unknown flags ", flags, hint);
  const Spec spec{.cell = int(cell),
                  .dtype = dtype,
                  .directions = flags & kBidirectional ? 2 : 1,
                  .input_size = input_size,
                  .hidden_size = hidden_size,
                  .output_size = output_size,
                  .bias = bool(flags & kBias),
                  .projection = bool(flags & kProjection),
                  .peephole = bool(flags & kPeepholes),
                  .layer_norm = bool(flags & kLayerNorm),
                  .precision = dtype != DType::float32 ? Precision::full
                               : flags & kCpuTf32      ? Precision::tf32
                               : flags & kCpuBfloat16  ? Precision::bfloat16
                                                       : Precision::full};
  bool known = false;
  for_cells([&](int number, const auto& row) {
    if (number != cell) return;
    known = true;
    if (const int64_t refused = spec.options() & ~(row.options | kBias))
      fail("the cell ", row.name, " does not take the flags ", refused);
  });
  if (!known) fail("unknown cell ", cell, hint);
  return spec;
}

Stack::Stack(Arguments& arguments, bool is_cuda) : arguments_(arguments), is_cuda_(is_cuda) {
  if (!arguments.input.is_real()) fail("the input must be float32, float64, bfloat16 or float16");
  if (!(arguments.zoneout >= 0 && arguments.zoneout <= 1)) {
    fail("zoneout must lie between 0 and 1, but is ", arguments.zoneout);
  }
  axes_ = {.unbatched = !arguments.batch_sizes && arguments.input.dim() == (has(kSingleStep) ? 1 : 2),
           .batch_first = has(kBatchFirst) && arguments.input.dim() == 3};
  axes_.to_kernels(arguments.input, true);
  for (Array& state : arguments.initial) axes_.to_kernels(state, false);
  check_weights();
  if (std::ranges::any_of(arguments.weights, &Array::is_packed)) check_packed_weights();
  check_sequence();
  check_states();
}

void Stack::check_weights() {
  const std::span<const Array> weights = arguments_.weights;
  const Array& input = arguments_.input;
  if (weights.size() < 2 || weights[kWeightIh].dim() != 2 || weights[kWeightHh].dim() != 2) {
    fail("the weights must start with the matrices weight_ih and weight_hh");
  }
  const int64_t output_size = weights[kWeightHh].shape[1];
  spec_ = make_spec(arguments_.cell, arguments_.flags, input.dtype(), weights[kWeightIh].shape[1],
                    output_size, output_size);
  traits_ = traits_of(spec_);
  if (spec_.projection) spec_.hidden_size = weights[kWeightHh].shape[0] / traits_.gates;
  if (spec_.input_size < 1 || spec_.hidden_size < 1 || output_size < 1) fail("the weights must not be empty");
  if (output_size > spec_.hidden_size) fail("the projection must not be wider than the hidden state");

  for (int which = 0; which < kWeightCount; ++which)
    present_weights_ |= kWeights[which].belongs_to(arguments_.flags, traits_) << which;
  const size_t per_layer = spec_.directions * std::popcount(present_weights_);
  if (weights.size() % per_layer != 0) {
    fail("these options take ", per_layer, " weights for each layer, but there are ", weights.size());
  }
  layers_ = weights.size() / per_layer;
  const Element element =
      arguments_.weight_element == Element::other ? input.element : arguments_.weight_element;
  for (int64_t index = 0; index < layers_; ++index) {
    const Spec spec = spec_of(index);
    for_weights(index, [&](int direction, int which, int64_t position) {
      const WeightShape shape = weight_shape(spec, traits_, which);
      expect(weights[position], WeightName{which, direction, has(kSingleStep) ? -1 : index},
             shape.is_matrix ? Shape{shape.rows, shape.columns} : Shape{shape.columns}, element,
             input.device);
    });
  }
}

// They bring their own precision.
void Stack::check_packed_weights() {
  if (has(kSave) || arguments_.weight_element != Element::other) fail("packed weights serve only inference");
  for (int64_t index = 0; index < layers_; ++index) {
    for_weights(index, [&](int, int which, int64_t position) {
      const Array& weight = arguments_.weights[position];
      if (weight.dim() != 2) return;
      const auto* matrix = static_cast<const cpu::PackedMatrix*>(weight.data);
      if (weight.is_packed && position == 0) spec_.precision = matrix->precision();
      if (!weight.is_packed || matrix->precision() != spec_.precision ||
          matrix->shape().gates != (which == kWeightHr ? 1 : traits_.gates))
        fail(kWeights[which].name, " was not packed for this cell, or not as the other matrices were");
    });
  }
}

void Stack::check_sequence() {
  const Arguments& given = arguments_;
  const Array &input = given.input, &batch_sizes = given.batch_sizes;
  const int dim = batch_sizes || has(kSingleStep) ? 2 : 3;
  if (input.dim() != dim) fail("input must have ", dim, " dimensions, got ", input.dim());
  if (input.shape[dim - 1] != spec_.input_size) {
    fail("input.size(-1) must be equal to input_size. Expected ", spec_.input_size, ", got ",
         input.shape[dim - 1]);
  }
  expect(input, "the input", input.shape, input.element, input.device);
  if (batch_sizes && (given.lengths || given.reset || has(kReturnStates))) {
    fail("packed input excludes lengths, reset and return_states");
  }
  if (has(kSingleStep) && (layers_ > 1 || has(kBidirectional) || has(kReturnStates) || batch_sizes)) {
    fail("a single step takes one layer, one direction and plain input, and returns only the state");
  }

  if (batch_sizes && batch_sizes.dim() != 1)
    fail("batch_sizes must have 1 dimension, got ", batch_sizes.dim());
  sequence_.steps = batch_sizes ? batch_sizes.shape[0] : dim == 3 ? input.shape[0] : 1;
  if (sequence_.steps == 0) fail("Expected sequence length to be larger than 0 in RNN");
  if (batch_sizes) {
    expect(batch_sizes, "batch_sizes", batch_sizes.shape, Element::int64, kHost);
    const int64_t* sizes = sequence_.batch_sizes = static_cast<const int64_t*>(batch_sizes.data);
    for (int64_t t = 0; t < sequence_.steps; ++t) {
      if (sizes[t] < 1 || (t > 0 && sizes[t] > sizes[t - 1])) {
        fail("batch_sizes must be positive and must not increase, but batch_sizes[", t, "] is ", sizes[t]);
      }
      if (__builtin_add_overflow(sequence_.tokens, sizes[t], &sequence_.tokens)) fail("batch_sizes overflow");
    }
    if (sequence_.tokens != input.shape[0]) {
      fail("batch_sizes add up to ", sequence_.tokens, ", but the packed input has ", input.shape[0],
           " rows");
    }
    sequence_.batch = sizes[0];
  } else {
    sequence_.batch = input.shape[dim - 2];
    sequence_.tokens = sequence_.steps * sequence_.batch;
  }
  const Shape each_token{sequence_.steps, sequence_.batch};
  if (given.lengths.element == Element::boolean) {
    expect(given.lengths, "mask", each_token, Element::boolean, input.device);
    sequence_.mask = static_cast<const uint8_t*>(given.lengths.data);
  } else {
    expect(given.lengths, "lengths", {sequence_.batch}, Element::int64, input.device);
    sequence_.lengths = static_cast<const int64_t*>(given.lengths.data);
  }
  expect(given.reset, "reset", each_token, Element::boolean, input.device);
  sequence_.reset = static_cast<const uint8_t*>(given.reset.data);
}

void Stack::check_states() const {
  const Arguments& given = arguments_;
  const int64_t count = layers_ * spec_.directions;
  for (int s = 0; s < kMostStates; ++s) expect_result(given.initial[s], "an initial state", kFinal + s);
  expect(given.dropout_mask, "dropout_mask", {count, sequence_.batch, spec_.output_size},
         Element(real_of(spec_.dtype)), given.input.device);
  expect(given.zoneout_seeds, "zoneout_seeds", {count}, Element::int64, given.input.device);
}

// States and gradients may have any dtype that is computed as the input's is.
void Stack::expect_result(const Array& array, const char* name, int result) const {
  if (!array) return;
  if (!returns(result)) fail(name, " was given, but this call has no such tensor");
  const bool alike = array.is_real() && real_of(array.dtype()) == real_of(spec_.dtype);
  expect(array, name, shape_of(result), alike ? array.element : arguments_.input.element,
         arguments_.input.device);
}

}  // namespace fused_rnn::binding
