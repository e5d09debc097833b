// Layers that run again and again on a few steps: planned, allocated and packed once, and started together.
#pragma once

#include <deque>

#include "cpu/passes/passes.h"

namespace fused_rnn::cpu {

class PreparedStack {
 public:
  // The layers have the most steps that a run may have. Their weights must never change.
  explicit PreparedStack(std::vector<Layer> layers)
      : layers_(std::move(layers)), most_steps_(layers_[0].sequence.steps) {}

  int64_t most_steps() const { return most_steps_; }
  void run(const View& input, int64_t steps, void* output, int pool_size);

 private:
  struct Preparation {
    Preparation(const std::vector<Layer>& layers, Threads threads);

    Arena arena;
    const TokenOrder order;
    std::deque<Job> jobs;
    std::vector<ForwardWorker*> workers;  // for each layer, one for each of its threads
    int pool_size, threads = 1;
    std::optional<Barrier> between_layers;
  };

  void set_steps(int64_t steps);

  std::vector<Layer> layers_;
  const int64_t most_steps_;
  std::optional<Preparation> prepared_;
};

}  // namespace fused_rnn::cpu
