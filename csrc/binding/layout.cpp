// Where each layer of a valid call finds its operands, and leaves its results.
#include "binding/stack.h"

namespace fused_rnn::binding {

Spec Stack::spec_of(int64_t index) const {
  Spec spec = spec_;
  if (index > 0) spec.input_size = spec.directions * spec.output_size;
  return spec;
}

bool Stack::returns(int result) const {
  if (result == kOutput) return !has(kSingleStep);
  return (result - kFinal) % kMostStates < traits_.states && (result < kHistory || has(kReturnStates));
}

Shape Stack::shape_of(int result) const {
  const int64_t steps = sequence_.steps, batch = sequence_.batch, count = layers_ * spec_.directions;
  if (result == kOutput) {
    const int64_t width = spec_.directions * spec_.output_size;
    return sequence_.batch_sizes ? Shape{sequence_.tokens, width} : Shape{steps, batch, width};
  }
  const int64_t width = spec_.width_of((result - kFinal) % kMostStates);
  if (has(kSingleStep)) return {batch, width};
  return result >= kHistory ? Shape{steps, count, batch, width} : Shape{count, batch, width};
}

int64_t Stack::saved_per_direction() const {
  const int64_t record =
      record_layout(spec_, traits_, is_cuda_ ? cuda_record(spec_.dtype) : cpu_record(spec_.dtype)).size;
  // A record is larger than a token's checkpoint and its output, so this bounds every sum.
  if (double(sequence_.tokens) * record * layers_ > 0x1p56)
    fail("can't allocate memory for ", sequence_.tokens, " tokens");
  return has(kRecompute) ? checkpoint_bytes(spec_, sequence_.batch, sequence_.tokens)
                         : sequence_.tokens * record;
}

int64_t Stack::saved_output_offset(int64_t index) const {
  return spec_.directions * (layers_ * saved_per_direction() +
                             index * sequence_.tokens * spec_.output_size * size_of(spec_.dtype));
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

Layer Stack::layer(int64_t index, void* saved) const {
  const Arguments& given = arguments_;
  Layer layer{.spec = spec_of(index),
              .sequence = sequence_,
              .input = given.input.over_time(),
              .zoneout = given.zoneout,
              .saving = !saved            ? Saving::nothing
                        : has(kRecompute) ? Saving::checkpoints
                                          : Saving::records,
              .allow_tf32 = has(kAllowTf32)};
  if (index > 0 && saved) layer.input = as_output(static_cast<char*>(saved) + saved_output_offset(index - 1));
  for_weights(index, [&](int direction, int which, int64_t position) {
    const Array& weight = given.weights[position];
    View& view = layer.directions[direction].weights[which] = weight.rows();
    if (!weight.transposed()) view.unit_stride = 1;  // an axis of size 1 may claim any stride
    if (weight.contiguous()) view.row_stride = weight.shape[weight.dim() - 1];
    if (weight.is_packed)
      layer.directions[direction].packed[which] = static_cast<const cpu::PackedMatrix*>(weight.data);
  });
  for (int d = 0; d < spec_.directions; ++d) {
    Direction& direction = layer.directions[d];
    const int64_t number = index * spec_.directions + d;
    for (int s = 0; s < traits_.states; ++s) direction.initial[s] = state(given.initial[s], index, d);
    direction.dropout_mask = state(given.dropout_mask, index, d);
    direction.dropout_mask.unit_stride = 1;  // a contiguous axis of size 1 may claim any stride
    if (given.zoneout_seeds)
      direction.zoneout_seed = static_cast<const int64_t*>(given.zoneout_seeds.data) + number;
    if (saved) direction.saved = static_cast<char*>(saved) + number * saved_per_direction();
  }
  return layer;
}

Layer Stack::forward_layer(int64_t index, const Buffers& buffers) const {
  const auto output_of = [&](int64_t number) {
    const int64_t above = layers_ - 1 - number;
    if (above && buffers.saved)
      return as_output(static_cast<char*>(buffers.saved) + saved_output_offset(number));
    return as_output(above % 2 ? buffers.spare : buffers.results.arrays[kOutput].data);
  };
  Layer result = layer(index, buffers.saved);
  if (index > 0) result.input = output_of(index - 1);
  for (int direction = 0; direction < spec_.directions; ++direction) {
    place_results(result.directions[direction], index, direction, output_of(index), buffers.results);
  }
  return result;
}

std::vector<Layer> Stack::forward_layers(const Buffers& buffers) const {
  std::vector<Layer> all;
  all.reserve(layers_);
  for (int64_t index = 0; index < layers_ && !empty(); ++index) all.push_back(forward_layer(index, buffers));
  return all;
}

}  // namespace fused_rnn::binding
