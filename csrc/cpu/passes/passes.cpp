#include "cpu/passes/passes.h"

#include <cstring>
#include <deque>

#include "cpu/passes/backward.h"

namespace fused_rnn::cpu {
namespace {

Workload workload_of(const Layer& layer, const TokenOrder& order) {
  const Sequence& sequence = layer.sequence;
  return {layer.spec, sequence.steps, sequence.batch, order.tokens_before(sequence.steps),
          layer.saving != Saving::nothing};
}

// run(job, arena) returns what run_together did. Given too few threads, it runs again on a plan that fits.
template <class Run>
void run_planned(const Layer& layer, int pool_size, Run run) {
  const ScopedArena arena;
  const TokenOrder order(layer.sequence, arena);
  const Workload workload = workload_of(layer, order);
  for (Threads threads{pool_size};;) {
    const Job job(layer, order, make_plan(workload, threads));
    threads.granted = run(job, arena);
    if (threads.granted >= job.plan.threads()) return;
  }
}

using Targets = BackwardWorker::Targets;

Targets* make_targets(const Job& job, Arena& arena, const LayerGradients& gradients) {
  const Spec& spec = job.layer.spec;
  View inputs[] = {gradients.input, gradients.input};
  const bool concurrent = job.plan.direction_teams > 1;
  if (concurrent && gradients.input) {
    inputs[1].data =
        arena.allocate(job.layer.sequence.tokens * spec.input_size * size_of(gradients.input.dtype));
  }
  Targets* all = arena.allocate<Targets>(job.plan.row_teams * spec.directions);
  for (int team = 0; team < job.plan.row_teams; ++team) {
    for (int direction = 0; direction < spec.directions; ++direction) {
      Targets& targets = all[team * spec.directions + direction];
      targets = {inputs[direction], direction == 1 && !concurrent};
      for (int which = 0; which < kWeightCount; ++which) {
        void* result = gradients.directions[direction].weights[which];
        const int64_t bytes = weight_shape(spec, job.traits, which).size() * size_of(real_of(spec.dtype));
        targets.weights[which] = team > 0 && result ? arena.allocate(bytes) : result;
      }
    }
  }
  return all;
}

// Adds the teams' own buffers to the results, always in the same order. This does one of `parts` parts.
void sum_targets(const Job& job, const Targets* all, int part, int parts) {
  const Spec& spec = job.layer.spec;
  const auto add = [&](void* result, void* addend, int64_t count, DType dtype) {
    if (addend == result) return;
    const Range own = split(count, parts, part, 64);
    const auto from_own = [&](void* data) {
      return Block{static_cast<char*>(data), 0, 0, dtype}.from_unit(own.begin);
    };
    job.kernels.lane->combine(from_own(result), from_own(addend), {}, true, 1, own.size);
  };
  const View& input = all[0].input;
  add(input.data, all[spec.directions - 1].input.data, job.layer.sequence.tokens * spec.input_size,
      input.dtype);
  for (int index = spec.directions; index < job.plan.row_teams * spec.directions; ++index) {
    for (int which = 0; which < kWeightCount; ++which) {
      add(all[index % spec.directions].weights[which], all[index].weights[which],
          weight_shape(spec, job.traits, which).size(), real_of(spec.dtype));
    }
  }
}

void clear_checkpoints(const Job& job) {
  const Layer& layer = job.layer;
  const int64_t bytes =
      checkpoint_bytes(layer.spec, layer.sequence.batch, job.order.tokens_before(layer.sequence.steps));
  for (int d = 0; d < layer.spec.directions; ++d) std::memset(layer.directions[d].saved, 0, bytes);
}

// False, with nothing done, where the layers are to run in turn.
bool run_as_wavefront(std::span<const Layer> layers, int pool_size) {
  const ScopedArena arena;
  const TokenOrder order(layers[0].sequence, arena);
  const Wavefront wavefront = plan_wavefront(workload_of(layers[0], order), layers.size(), {pool_size});
  if (wavefront.threads == 0) return false;
  std::deque<Job> jobs;
  std::vector<ForwardWorker*> workers;
  for (size_t i = 0; i < layers.size(); ++i) {
    workers.push_back(
        make_workers<ForwardWorker>(jobs.emplace_back(layers[i], order, wavefront.plans[i]), arena));
  }
  const Barrier tick(arena, wavefront.threads);
  const int64_t steps = layers[0].sequence.steps, window = wavefront.window_steps;
  // Layers may share an output buffer: a window has been read by the time the next but one overwrites it.
  return wavefront.threads <= run_together(wavefront.threads, pool_size, [&](int thread) {
           for (int64_t lead = 0; lead < steps + (wavefront.threads - 1) * window; lead += window) {
             if (lead > 0) tick.for_member(thread).meet();
             const int64_t begin = lead - thread * window;
             for (size_t i = 0; i < layers.size() && begin >= 0 && begin < steps; ++i) {
               if (wavefront.thread_of[i] == thread)
                 workers[i]->run_window(begin, std::min(begin + window, steps));
             }
           }
         });
}

}  // namespace

bool rounds_float_weights() { return current_kernels(DType::bfloat16).matrix->operand == DType::bfloat16; }

void forward(std::span<const Layer> layers, int pool_size) {
  if (layers.size() > 1 && run_as_wavefront(layers, pool_size)) return;
  for (const Layer& layer : layers) {
    run_planned(layer, pool_size, [&](const Job& job, Arena& arena) {
      if (layer.saving == Saving::checkpoints) clear_checkpoints(job);
      ForwardWorker* workers = make_workers<ForwardWorker>(job, arena);
      return run_together(job.plan.threads(), pool_size, [&](int thread) { workers[thread].run(); });
    });
  }
}

void backward(const Layer& layer, const LayerGradients& gradients, int pool_size) {
  run_planned(layer, pool_size, [&](const Job& job, Arena& arena) {
    const int threads = job.plan.threads();
    const Targets* targets = make_targets(job, arena, gradients);
    BackwardWorker* workers = make_workers<BackwardWorker>(job, arena, gradients, targets);
    const Barrier everyone(arena, threads);
    return run_together(threads, pool_size, [&](int thread) {
      workers[thread].run();
      if (threads == job.plan.unit_slices) return;
      everyone.for_member(thread).meet();
      sum_targets(job, targets, thread, threads);
    });
  });
}

}  // namespace fused_rnn::cpu
