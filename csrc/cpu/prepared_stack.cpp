#include "cpu/prepared_stack.h"

namespace fused_rnn::cpu {

PreparedStack::Preparation::Preparation(const std::vector<Layer>& layers, Threads offer)
    : order(layers[0].sequence, arena), pool_size(offer.pool_size) {
  for (const Layer& layer : layers) {
    const Workload workload{
        .spec = layer.spec,
        .steps = layer.sequence.steps,
        .batch = layer.sequence.batch,
        .tokens = layer.sequence.tokens,
        .packed_once = true,
        .narrow_weights = layer.directions[0].weights[kWeightIh].dtype != layer.spec.dtype};
    const Job& job = jobs.emplace_back(layer, order, make_plan(workload, offer));
    shares.push_back(make_shares<ForwardShare>(job, arena));
    threads = std::max(threads, job.plan.threads());
  }
  between_layers.emplace(arena, threads);
}

void PreparedStack::run(int pool_size) {
  if (!prepared_ || prepared_->pool_size != pool_size) prepared_.emplace(layers, Threads{pool_size});
  while (true) {
    const Preparation& prepared = *prepared_;
    const int granted = run_together(prepared.threads, pool_size, [&](int thread) {
      for (size_t layer = 0; layer < layers.size(); ++layer) {
        if (layer > 0) prepared.between_layers->for_member(thread).meet();
        if (thread < prepared.jobs[layer].plan.threads()) prepared.shares[layer][thread].run();
      }
    });
    if (granted >= prepared.threads) return;
    prepared_.emplace(layers, Threads{pool_size, granted});
  }
}

}  // namespace fused_rnn::cpu
