// The CPU backend's entry points: plan a layer, give each thread its share, and run them.
#pragma once

#include "cpu/forward.h"

namespace fused_rnn::cpu {

// `pool_size` is torch's number of threads. Each of `layers` reads the output of the one before.
void forward(std::span<const Layer> layers, int pool_size);
void backward(const Layer& layer, const LayerGradients& gradients, int pool_size);

// Whether a bfloat16 layer may have float32 weights, which are then rounded as they are read.
bool rounds_float_weights();

// One Share for each of the job's threads.
template <class ShareType, class... Arguments>
ShareType* make_shares(const Job& job, Arena& arena, const Arguments&... arguments) {
  ShareType* shares = arena.allocate<ShareType>(job.plan.threads());
  for (int thread = 0; thread < job.plan.threads(); ++thread) {
    const int slice = Seat(job.plan, thread).slice;
    new (shares + thread)
        ShareType(job, arena, thread, slice ? shares + thread - slice : nullptr, arguments...);
  }
  return shares;
}

}  // namespace fused_rnn::cpu
