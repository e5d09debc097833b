// Layers that run on frame after frame: planned, allocated and packed once, and started together.
#pragma once

#include <deque>

#include "cpu/passes.h"

namespace fused_rnn::cpu {

class PreparedStack {
 public:
  // Between runs, only the Views' addresses and row strides may change, and the weights not at all.
  std::vector<Layer> layers;

  void run(int pool_size);

 private:
  struct Preparation {
    Preparation(const std::vector<Layer>& layers, Threads threads);

    Arena arena;
    const TokenOrder order;
    std::deque<Job> jobs;
    std::vector<ForwardShare*> shares;  // for each layer, one for each of its threads
    int pool_size, threads = 1;
    std::optional<Barrier> between_layers;
  };
  std::optional<Preparation> prepared_;
};

}  // namespace fused_rnn::cpu
