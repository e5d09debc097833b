// The small fixed layer on which a schedule is proved. It draws on no random generator but its own.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "cuda/device.h"

namespace fused_rnn::cuda {

// What a sample has in common with the calls that it stands for: all that can select a kernel.
struct Variant {
  int cell;
  DType dtype;
  Saving saving;
  bool tf32, projection, peephole, layer_norm, packed, lengths, mask, reset, dropout, zoneout, states;

  auto operator<=>(const Variant&) const = default;
};

// `gradients` is null for the forward pass.
Variant variant_of(const Layer& layer, const LayerGradients* gradients);
std::string describe(const Variant& variant);

class Sample {
 public:
  struct Result {
    std::string name;
    std::vector<double> values;
  };

  // In the device's memory, or without one in the host's. Every dtype gets exactly the same values.
  Sample(const Variant& variant, Device* device);

  // Waits for the device. What no kernel has written is a NaN. Gradients are among them if the variant saves.
  std::vector<Result> results() const;

  Layer layer;
  Layer backward_layer;  // the same without its results
  LayerGradients gradients;

 private:
  struct Output {
    std::string name;
    View view;
    int64_t count;
  };

  void make_sequence(const Variant& variant);
  void make_arguments(const Variant& variant, Direction& direction);
  template <class Holder, class Make>
  void make_results(const Variant& variant, Holder& holder, Make make);

  // (rows, width), or with kOverTime (T, B, width).
  static constexpr int64_t kOverTime = -1;
  View random(int64_t rows, int64_t width, double scale, bool only_signs = false);
  View output(const std::string& name, int64_t rows, int64_t width, DType dtype);
  int64_t count(int64_t rows, int64_t width) const;
  View shaped(void* data, int64_t rows, int64_t width, DType dtype) const;
  template <class T>
  T* place(const std::vector<T>& values);

  Device* const device_;
  std::minstd_rand chance_;
  std::vector<std::shared_ptr<void>> buffers_;
  std::vector<int64_t> batch_sizes_;
  std::vector<Output> outputs_;
};

}  // namespace fused_rnn::cuda
