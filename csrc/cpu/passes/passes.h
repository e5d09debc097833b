// The CPU backend's entry points: plan a layer, give each thread its part, and run them.
#pragma once

#include "cpu/passes/forward.h"

namespace fused_rnn::cpu {

// `pool_size` is torch's number of threads. Each of `layers` reads the output of the one before.
void forward(std::span<const Layer> layers, int pool_size);
void backward(const Layer& layer, const LayerGradients& gradients, int pool_size);

// Whether a bfloat16 layer may have float32 weights, which are then rounded as they are read.
bool rounds_float_weights();

// One Worker for each of the job's threads.
template <class WorkerType, class... Arguments>
WorkerType* make_workers(const Job& job, Arena& arena, const Arguments&... arguments) {
  WorkerType* workers = arena.allocate<WorkerType>(job.plan.threads());
  for (int thread = 0; thread < job.plan.threads(); ++thread) {
    const int slice = Seat(job.plan, thread).slice;
    new (workers + thread)
        WorkerType(job, arena, thread, slice ? workers + thread - slice : nullptr, arguments...);
  }
  return workers;
}

}  // namespace fused_rnn::cpu
