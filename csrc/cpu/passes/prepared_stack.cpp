#include "cpu/passes/prepared_stack.h"

namespace fused_rnn::cpu {

PreparedStack::Preparation::Preparation(const std::vector<Layer>& layers, Threads offer)
    : order(layers[0].sequence, arena), pool_size(offer.pool_size) {
  for (const Layer& layer : layers) {
    Workload workload = Workload::of(layer, layer.sequence.tokens);
    workload.plain = false;  // for these are ForwardWorkers
    workload.narrow_weights = layer.directions[0].weights[kWeightIh].dtype != layer.spec.dtype;
    const Job& job = jobs.emplace_back(layer, order, make_plan(workload, offer));
    workers.push_back(make_workers<ForwardWorker>(job, arena));
    threads = std::max(threads, job.plan.threads());
  }
  between_layers.emplace(arena, threads);
}

void PreparedStack::set_steps(int64_t steps) {
  for (Layer& layer : layers_)
    layer.sequence.steps = steps, layer.sequence.tokens = steps * layer.sequence.batch;
}

void PreparedStack::run(const View& input, int64_t steps, void* output, int pool_size) {
  layers_.front().input = input;
  layers_.back().directions[0].output.data = output;
  const auto prepare = [&](Threads threads) {
    set_steps(most_steps_);
    prepared_.emplace(layers_, threads);
  };
  if (!prepared_ || prepared_->pool_size != pool_size) prepare({pool_size});
  while (true) {
    set_steps(steps);
    const Preparation& prepared = *prepared_;
    const int granted = run_together(prepared.threads, pool_size, [&](int thread) {
      for (size_t layer = 0; layer < layers_.size(); ++layer) {
        if (layer > 0) prepared.between_layers->for_member(thread).meet();
        if (thread < prepared.jobs[layer].plan.threads()) prepared.workers[layer][thread].run();
      }
    });
    if (granted >= prepared.threads) return;
    prepare({pool_size, granted});
  }
}

}  // namespace fused_rnn::cpu
