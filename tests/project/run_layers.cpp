// Runs seeded layers through the CPU backend without torch, and prints every result as a line of numbers.
// test_platforms.py compares another processor's lines with this one's.
#include <cstdio>
#include <deque>
#include <random>
#include <vector>

#include "cpu/passes/passes.h"

using namespace fused_rnn;

namespace {

constexpr int64_t kSteps = 11, kBatch = 10, kInputs = 13, kHidden = 37;

class Tensors {
 public:
  // (steps, rows, units), filled with values from -scale to scale.
  View add(DType dtype, int64_t steps, int64_t rows, int64_t units, bool is_result, double scale = 1) {
    const int64_t count = steps * rows * units;
    std::vector<double> doubles(count);
    for (double& value : doubles) value = (int(random_() % 257) - 128) * scale / 128;
    std::vector<float> floats(doubles.begin(), doubles.end());
    Tensor& tensor = tensors_.emplace_back(Tensor{std::vector<double>(count), dtype, is_result});
    copy(tensor.block(), real_block(dtype, doubles, floats), count);
    return {tensor.memory.data(), dtype, steps > 1 ? rows * units : 0, units, 1};
  }

  void print() {
    for (Tensor& tensor : tensors_) {
      if (!tensor.is_result) continue;
      std::vector<double> doubles(tensor.memory.size());
      std::vector<float> floats(doubles.size());
      copy(real_block(tensor.dtype, doubles, floats), tensor.block(), doubles.size());
      for (size_t i = 0; i < doubles.size(); ++i) std::printf("%.17g ", doubles[i] + floats[i]);
      std::printf("\n");
    }
  }

 private:
  struct Tensor {
    std::vector<double> memory;
    DType dtype;
    bool is_result;
    cpu::Block block() { return {reinterpret_cast<char*>(memory.data()), 0, 0, dtype}; }
  };
  static cpu::Block real_block(DType dtype, std::vector<double>& doubles, std::vector<float>& floats) {
    void* data = dtype == DType::float64 ? static_cast<void*>(doubles.data()) : floats.data();
    return {static_cast<char*>(data), 0, 0, real_of(dtype)};
  }
  static void copy(const cpu::Block& to, const cpu::Block& from, int64_t count) {
    cpu::instruction_sets()[0].kernels(to.dtype).lane->copy(to, from, 1, count);
  }

  std::deque<Tensor> tensors_;
  std::mt19937 random_;
};

void run(int cell, int64_t taken, DType dtype, bool options) {
  static const int64_t lengths[kBatch] = {11, 3, 0, 11, 7, 1, 9, 11, 2, 8}, seed = 12345;
  const auto has = [&](Option option) { return options && taken & option; };
  const int64_t outputs = has(kProjection) ? 19 : kHidden;
  const Spec spec{
      cell, dtype, 2, kInputs, kHidden, outputs, true, has(kProjection), has(kPeepholes), has(kLayerNorm)};
  Tensors tensors;
  Layer layer{.spec = spec,
              .sequence = {kSteps, kBatch, kSteps * kBatch, nullptr, options ? lengths : nullptr},
              .input = tensors.add(dtype, kSteps, kBatch, kInputs, false),
              .zoneout = options ? 0.25 : 0,
              .saving = options ? Saving::checkpoints : Saving::records};
  LayerGradients gradients{.input = tensors.add(dtype, kSteps, kBatch, kInputs, true)};
  const View output = tensors.add(dtype, kSteps, kBatch, 2 * outputs, true);
  for (int d = 0; d < 2; ++d) {
    Direction& direction = layer.directions[d];
    direction.output = output.shifted(d * outputs);
    direction.zoneout_seed = &seed;
    direction.saved = tensors
                          .add(DType::float64, kSteps, kBatch,
                               record_layout(spec, traits_of(spec), cpu_record(dtype)).size / 8 + 1, false)
                          .data;
    gradients.directions[d].output = tensors.add(dtype, kSteps, kBatch, outputs, false);
    for (int which = 0; which < kWeightCount; ++which) {
      const WeightShape shape = weight_shape(spec, traits_of(spec), which);
      if (shape.rows == 0) continue;
      direction.weights[which] = tensors.add(dtype, 1, shape.rows, shape.columns, false, 0.125);
      gradients.directions[d].weights[which] =
          tensors.add(real_of(dtype), 1, shape.rows, shape.columns, true).data;
    }
  }
  cpu::forward({&layer, 1}, 2);
  for (Direction& direction : layer.directions) direction.output = {};
  cpu::backward(layer, gradients, 2);
  std::printf("dtype %d\n", int(dtype));
  tensors.print();
}

// A quantized layer's output.
void run_int8(int cell, int64_t batch) {
  constexpr int64_t inputs = 75, hidden = 46;
  const Spec spec{cell,  DType::float32, 1,     inputs, hidden,         hidden,
                  false, false,          false, false,  Precision::int8};
  const CellTraits traits = traits_of(spec);
  Tensors tensors;
  Layer layer{.spec = spec,
              .sequence = {kSteps, batch, kSteps * batch},
              .input = tensors.add(spec.dtype, kSteps, batch, inputs, false)};
  Direction& direction = layer.directions[0];
  direction.output = tensors.add(spec.dtype, kSteps, batch, hidden, true);
  std::deque<cpu::PackedMatrix> matrices;
  std::mt19937 random;
  for (const Weight which : {kWeightIh, kWeightHh}) {
    const WeightShape shape = weight_shape(spec, traits, which);
    std::vector<int8_t> values(shape.size());
    for (int8_t& value : values) value = int(random() % 255) - 127;
    const std::vector<float> row_scales(shape.rows, 1e-3f), column_scales(shape.columns, 0.9f);
    direction.packed[which] = &matrices.emplace_back(
        cpu::current_instruction_set(), cpu::PackedMatrix::Shape{traits.gates, hidden, shape.columns},
        values.data(), row_scales.data(), column_scales.data());
  }
  cpu::forward({&layer, 1}, 2);
  std::printf("dtype 4\n");
  tensors.print();
}

}  // namespace

int main() {
  std::printf("%s %s\n", cpu::instruction_sets()[0].name, cpu::has_openmp() ? "threaded" : "single-threaded");
  for (const bool options : {false, true}) {
    cpu::overrides() = {.unit_slices = 2, .packed = !options};
    for_cells([&](int cell, auto) { run_int8(cell, options ? 1 : kBatch); });
    for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16, DType::float16}) {
      for_cells([&](int cell, auto row) { run(cell, row.options, dtype, options); });
    }
  }
}
