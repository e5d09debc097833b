#include "cpu/passes/passes.h"

#include <cstring>
#include <deque>

#include "cpu/passes/across_batch.h"

namespace fused_rnn::cpu {
namespace {

Workload workload_of(const Layer& layer, const TokenOrder& order) {
  return Workload::of(layer, order.tokens_before(layer.sequence.steps));
}

// run(job, arena) returns what run_together did. Given too few threads, it runs again on a plan that fits.
template <class Run>
void run_planned(const Layer& layer, bool by_row, int pool_size, Run run) {
  const ScopedArena arena;
  const TokenOrder order(layer.sequence, arena);
  Workload workload = workload_of(layer, order);
  workload.by_row = by_row;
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
  const Sequence& sequence = job.layer.sequence;
  const bool narrows = gradients.narrow_matrices && job.plan.row_teams == 1 &&
                       job.plan.block_rows >= sequence.batch && sequence.steps == 1;
  Targets* all = arena.allocate<Targets>(job.plan.row_teams * spec.directions);
  for (int team = 0; team < job.plan.row_teams; ++team) {
    for (int direction = 0; direction < spec.directions; ++direction) {
      Targets& targets = all[team * spec.directions + direction];
      targets = {inputs[direction], direction == 1 && !concurrent, {}, narrows};
      for (int which = 0; which < kWeightCount; ++which) {
        void* result = gradients.directions[direction].weights[which];
        const WeightShape shape = weight_shape(spec, job.traits, which);
        const bool is_apart =
            (team > 0 && !gradients.by_row) || (shape.is_matrix && gradients.narrow_matrices && !narrows);
        targets.weights[which] =
            is_apart && result ? arena.allocate(shape.size() * size_of(real_of(spec.dtype))) : result;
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

// The gradients that were to be narrow, but had to be summed as reals.
void narrow_targets(const Job& job, const Targets* all, const LayerGradients& gradients) {
  const Spec& spec = job.layer.spec;
  for (int direction = 0; direction < spec.directions; ++direction) {
    for (const Weight which : {kWeightIh, kWeightHh, kWeightHr}) {
      const Block result{static_cast<char*>(gradients.directions[direction].weights[which]), 0, 0,
                         spec.dtype};
      const Block sums{static_cast<char*>(all[direction].weights[which]), 0, 0, real_of(spec.dtype)};
      if (sums.data != result.data)
        job.kernels.lane->copy(result, sums, 1, weight_shape(spec, job.traits, which).size());
    }
  }
}

// One worker for each of the job's threads runs, and then after(thread).
template <class WorkerType, class After, class... Arguments>
int run_workers(const Job& job, Arena& arena, int pool_size, After after, const Arguments&... arguments) {
  WorkerType* workers = make_workers<WorkerType>(job, arena, arguments...);
  return run_together(job.plan.threads(), pool_size,
                      [&](int thread) { workers[thread].run(), after(thread); });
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

void forward(std::span<const Layer> layers, int pool_size) {
  if (layers.size() > 1 && run_as_wavefront(layers, pool_size)) return;
  for (const Layer& layer : layers) {
    run_planned(layer, false, pool_size, [&](const Job& job, Arena& arena) {
      if (layer.saving == Saving::checkpoints) clear_checkpoints(job);
      const auto nothing = [](int) {};
      return job.plan.across_batch ? run_workers<AcrossBatchWorker>(job, arena, pool_size, nothing)
                                   : run_workers<ForwardWorker>(job, arena, pool_size, nothing);
    });
  }
}

void backward(const Layer& layer, const LayerGradients& gradients, int pool_size) {
  run_planned(layer, gradients.by_row, pool_size, [&](const Job& job, Arena& arena) {
    const int threads = job.plan.threads();
    const Targets* targets = make_targets(job, arena, gradients);
    const Barrier everyone(arena, threads);
    const auto sum = [&](int thread) {
      if (threads == job.plan.unit_slices) return;
      everyone.for_member(thread).meet();
      sum_targets(job, targets, thread, threads);
    };
    const int granted = job.plan.across_batch
                            ? run_workers<AcrossBatchWorker>(job, arena, pool_size, sum, &gradients, targets)
                            : run_workers<BackwardWorker>(job, arena, pool_size, sum, gradients, targets);
    if (granted >= threads && gradients.narrow_matrices) narrow_targets(job, targets, gradients);
    return granted;
  });
}

}  // namespace fused_rnn::cpu
