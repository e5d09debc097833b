#include "cuda/sample.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "cells/record.h"
#include "cells/weights.h"

namespace fused_rnn::cuda {
namespace {

// Enough steps for both phases of both of a cluster's barriers, and enough units for three blocks, the last
// of them part empty. Any schedule that can hold some layer on a device can hold this one.
constexpr int64_t kSteps = 6, kBatch = 11, kInputs = 12, kHidden = 40, kProjected = 24;

constexpr const char* kStateNames[kMostStates] = {"h", "c"};

// Every dtype must hold the value exactly, as a normal number or zero.
void encode(double value, DType dtype, char* to) {
  const uint32_t bits = std::bit_cast<uint32_t>(float(value));
  const uint16_t half = value ? (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13 : 0;
  const uint16_t narrow = dtype == DType::float16 ? half : bits >> 16;
  const int64_t size = size_of(dtype);
  std::memcpy(to,
              size == 8   ? static_cast<const void*>(&value)
              : size == 4 ? (const void*)&bits
                          : &narrow,
              size);
}

double decode(const char* from, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype == DType::float64) return std::bit_cast<double>(bits);
  if (dtype != DType::float16)
    return std::bit_cast<float>(uint32_t(dtype == DType::float32 ? bits : bits << 16));
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 31) return NAN;
  return (bits >> 15 ? -1 : 1) * std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
}

std::string cell_name(int cell) {
  std::string name;
  for_cells([&](int number, const auto& row) {
    if (number == cell) name = row.name;
  });
  return name;
}

}  // namespace

Variant variant_of(const Layer& layer, const LayerGradients* gradients) {
  const Spec& spec = layer.spec;
  const auto has_states = [](const auto& holder) { return holder.history[kH] || holder.history[kC]; };
  return {.cell = spec.cell,
          .dtype = spec.dtype,
          .saving = layer.saving,
          .tf32 = layer.allow_tf32 && spec.dtype == DType::float32,
          .projection = spec.projection,
          .peephole = spec.peephole,
          .layer_norm = spec.layer_norm,
          .packed = bool(layer.sequence.batch_sizes),
          .lengths = bool(layer.sequence.lengths),
          .mask = bool(layer.sequence.mask),
          .reset = bool(layer.sequence.reset),
          .dropout = bool(layer.directions[0].dropout_mask),
          .zoneout = layer.zoneout != 0,
          .states = gradients ? has_states(gradients->directions[0]) : has_states(layer.directions[0])};
}

std::string describe(const Variant& variant) {
  const char* dtypes[] = {"float32", "float64", "bfloat16", "float16"};
  const char* savings[] = {"inference", "training", "training, recompute"};
  std::string text = std::string(dtypes[int(variant.dtype)]) + " " + cell_name(variant.cell) + " (" +
                     savings[int(variant.saving)];
  for (const auto& [present, name] : {std::pair{variant.tf32, "TF32"},
                                      {variant.projection, "proj_size"},
                                      {variant.peephole, "peephole"},
                                      {variant.layer_norm, "layer_norm"},
                                      {variant.packed, "packed"},
                                      {variant.lengths, "lengths"},
                                      {variant.mask, "mask"},
                                      {variant.reset, "reset"},
                                      {variant.dropout, "recurrent_dropout"},
                                      {variant.zoneout, "zoneout"},
                                      {variant.states, "return_states"}}) {
    if (present) text = text + ", " + name;
  }
  return text + ")";
}

template <class T>
T* Sample::place(const std::vector<T>& values) {
  const int64_t bytes = values.size() * sizeof(T);
  if (device_) {
    device_->transfer(buffers_.emplace_back(device_->hold(bytes)).get(), values.data(), bytes);
  } else {
    buffers_.emplace_back(std::aligned_alloc(64, round_up(bytes, 64)), std::free);
    if (!buffers_.back()) throw std::bad_alloc();
    std::memcpy(buffers_.back().get(), values.data(), bytes);
  }
  return static_cast<T*>(buffers_.back().get());
}

// Sets the fields that Direction and DirectionGradients share to make(name, rows, width).
template <class Holder, class Make>
void Sample::make_results(const Variant& variant, Holder& holder, Make make) {
  const Spec& spec = layer.spec;
  holder.output = make("output", kOverTime, spec.output_size);
  for (int s = 0; s < traits_of(spec).states; ++s) {
    holder.final[s] = make(std::string(kStateNames[s]) + "_n", kBatch, spec.width_of(s));
    if (variant.states)
      holder.history[s] = make(std::string("each step's ") + kStateNames[s], kOverTime, spec.width_of(s));
  }
}

Sample::Sample(const Variant& variant, Device* device) : device_(device) {
  // At ReLU's kink a rounding would change the gradient. One input of 1 or -1 keeps every unit clear of it.
  const bool is_relu = cell_name(variant.cell) == "rnn_relu";
  const Spec spec = layer.spec = {.cell = variant.cell,
                                  .dtype = variant.dtype,
                                  .directions = 2,
                                  .input_size = is_relu ? 1 : kInputs,
                                  .hidden_size = kHidden,
                                  .output_size = variant.projection ? kProjected : kHidden,
                                  .bias = true,
                                  .projection = variant.projection,
                                  .peephole = variant.peephole,
                                  .layer_norm = variant.layer_norm};
  layer.zoneout = variant.zoneout ? 0.25 : 0;
  layer.saving = variant.saving;
  layer.allow_tf32 = variant.tf32;
  make_sequence(variant);
  layer.input = random(kOverTime, spec.input_size, 1, is_relu);
  const bool saves = variant.saving != Saving::nothing;
  const RecordFormat format = device ? cuda_record(spec.dtype) : cpu_record(spec.dtype);
  const int64_t tokens = layer.sequence.tokens;
  const int64_t saved_bytes = variant.saving == Saving::checkpoints
                                  ? checkpoint_bytes(spec, kBatch, tokens)
                                  : tokens * record_layout(spec, traits_of(spec), format).size;
  for (Direction& direction : layer.directions) {
    make_arguments(variant, direction);
    if (saves) direction.saved = place(std::vector<char>(saved_bytes, -1));
  }
  backward_layer = layer;

  for (int d = 0; d < spec.directions; ++d) {
    const std::string of = d ? " in reverse" : "";
    make_results(variant, layer.directions[d], [&](const std::string& name, int64_t rows, int64_t width) {
      return output(name + of, rows, width, spec.dtype);
    });
    if (!saves) continue;
    DirectionGradients& own = gradients.directions[d];
    make_results(variant, own,
                 [&](const std::string&, int64_t rows, int64_t width) { return random(rows, width, 1); });
    for (int s = 0; s < traits_of(spec).states; ++s) {
      const std::string name = std::string("the gradient of ") + kStateNames[s] + "0" + of;
      own.initial[s] = output(name, kBatch, spec.width_of(s), spec.dtype);
    }
    for (int w = 0; w < kWeightCount; ++w) {
      const WeightShape shape = weight_shape(spec, traits_of(spec), w);
      const std::string name = std::string("the gradient of ") + kWeights[w].name + of;
      if (shape.rows) own.weights[w] = output(name, shape.rows, shape.columns, real_of(spec.dtype)).data;
    }
  }
  if (saves) gradients.input = output("the input's gradient", kOverTime, spec.input_size, spec.dtype);
}

void Sample::make_sequence(const Variant& variant) {
  Sequence& sequence = layer.sequence = {kSteps, kBatch, kSteps * kBatch};
  if (variant.packed) {
    for (int64_t t = 0; t < kSteps; ++t) {
      batch_sizes_.push_back(kBatch - t);
      sequence.tokens -= t;
    }
    sequence.batch_sizes = batch_sizes_.data();
  }
  std::vector<int64_t> lengths(kBatch);
  for (int64_t row = 0; row < kBatch; ++row) lengths[row] = kSteps - row % (kSteps + 1);
  if (variant.lengths) sequence.lengths = place(lengths);
  std::vector<uint8_t> reset(kSteps * kBatch);
  for (uint8_t& cut : reset) cut = chance_() % 6 == 0;
  if (variant.reset) sequence.reset = place(reset);
  if (!variant.mask) return;
  std::vector<uint8_t> mask(kSteps * kBatch);
  for (uint8_t& live : mask) live = chance_() % 3 != 0;
  sequence.mask = place(mask);
}

void Sample::make_arguments(const Variant& variant, Direction& direction) {
  const Spec& spec = layer.spec;
  const bool is_relu = cell_name(spec.cell) == "rnn_relu";
  for (int w = 0; w < kWeightCount; ++w) {
    const WeightShape shape = weight_shape(spec, traits_of(spec), w);
    const double scale = w == kWeightIh || w >= kPeephole ? 1 : is_relu ? 0.0625 : 0.25;
    if (shape.rows)
      direction.weights[w] = random(shape.rows, shape.columns, scale, is_relu && w == kWeightIh);
  }
  for (int s = 0; s < traits_of(spec).states; ++s) direction.initial[s] = random(kBatch, spec.width_of(s), 1);
  if (variant.zoneout) direction.zoneout_seed = place(std::vector<int64_t>{int64_t(chance_())});
  if (!variant.dropout) return;
  const DType real = real_of(spec.dtype);
  std::vector<char> mask(kBatch * spec.output_size * size_of(real));
  for (size_t at = 0; at < mask.size(); at += size_of(real))
    encode(chance_() % 5 ? 1.25 : 0, real, &mask[at]);
  direction.dropout_mask = shaped(place(mask), kBatch, spec.output_size, real);
}

int64_t Sample::count(int64_t rows, int64_t width) const {
  return (rows == kOverTime ? layer.sequence.tokens : rows) * width;
}

View Sample::shaped(void* data, int64_t rows, int64_t width, DType dtype) const {
  return {data, dtype, rows == kOverTime && batch_sizes_.empty() ? kBatch * width : 0, width};
}

// Seven bits and a sign, times a power of two.
View Sample::random(int64_t rows, int64_t width, double scale, bool only_signs) {
  const DType dtype = layer.spec.dtype;
  std::vector<char> bytes(count(rows, width) * size_of(dtype));
  for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
    const double value = (int(chance_() % 255) - 127) / 128.0;
    encode(scale * (only_signs ? std::copysign(1, value) : value), dtype, &bytes[at]);
  }
  return shaped(place(bytes), rows, width, dtype);
}

View Sample::output(const std::string& name, int64_t rows, int64_t width, DType dtype) {
  const std::vector<char> nans(count(rows, width) * size_of(dtype), -1);
  return outputs_.emplace_back(Output{name, shaped(place(nans), rows, width, dtype), count(rows, width)})
      .view;
}

std::vector<Sample::Result> Sample::results() const {
  std::vector<Result> all;
  for (const auto& [name, view, elements] : outputs_) {
    const int64_t size = size_of(view.dtype);
    std::vector<char> copy(device_ ? elements * size : 0);
    if (device_) device_->transfer(copy.data(), view.data, elements * size);
    const char* bytes = device_ ? copy.data() : static_cast<const char*>(view.data);
    std::vector<double> values(elements);
    for (int64_t i = 0; i < elements; ++i) values[i] = decode(bytes + i * size, view.dtype);
    all.push_back({name, std::move(values)});
  }
  return all;
}

}  // namespace fused_rnn::cuda
