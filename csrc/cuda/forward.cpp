#include "cuda/forward.h"

namespace fused_rnn::cuda {

ForwardLoop::ForwardLoop(Job& work)
    : TimeLoop(work),
      weight_ih_(job.weights(kWeightIh)),
      a_(job.allocate(spec.dtype, job.chunk_tokens(plan), job.gate_width)) {
  for (int d = 0; d < spec.directions; ++d) {
    const Direction& direction = job.layer.directions[d];
    ForwardTrack& track = params.tracks[d];
    track.output = direction.output;
    track.h_n = direction.h_n;
    track.c_n = direction.c_n;
    track.h_states = direction.h_states;
    track.c_states = direction.c_states;
    if (direction.h0) starts_from_zero_ = false;
  }
  if (!is_stepwise()) return;
  kernels_ = stepwise_forward_kernels(spec);
  if (job.traits.link != Link::none) allocate_scratch((job.traits.first_kept + 1) * spec.hidden_size);
}

void ForwardLoop::set_state(int direction, const View& new_h, const View& new_c) {
  job.copy_rows(new_h, h.batch(direction), spec.output_size);
  job.copy_rows(new_h, operand.batch(direction), spec.output_size, params.tracks[direction].dropout_mask);
  if (job.traits.has_c) job.copy_rows(new_c, c.batch(direction), spec.hidden_size);
}

void ForwardLoop::save_checkpoint(Chunk chunk) {
  const auto save = [&](const Matrix& state, const View& to) {
    job.copy({state.view(), to, job.batch, int(state.stride), int(state.stride)});
  };
  job.flush_copies();  // copies that share a launch have no order
  for (int d = 0; d < spec.directions; ++d) {
    save(h.batch(d), job.checkpoint(d, chunk, false));
    if (job.traits.has_c) save(c.batch(d), job.checkpoint(d, chunk, true));
  }
}

void ForwardLoop::run(Chunk chunk) {
  for (int d = 0; d < spec.directions; ++d) {
    const Span span = job.span(chunk, d);
    params.tracks[d].a = Job::token_rows(a_, d, span);
    job.multiply({job.inputs(plan, span, false), weight_ih_.of[d].transposed(), a_.batch(d), span.tokens,
                  job.gate_width, spec.input_size});
  }
  if (!is_stepwise()) return launch_tiles(chunk.first, chunk.steps);
  for (int64_t step = chunk.first; step < chunk.first + chunk.steps; ++step) run_step(step);
}

void ForwardLoop::run_step(int64_t step) {
  const int64_t hidden = spec.hidden_size, first_width = job.traits.first_gates * hidden;
  params.zero_product = step == 0 && starts_from_zero_;
  if (!params.zero_product) {
    job.multiply_step(step, operand, weight_hh.transposed(), product, first_width, spec.output_size);
  }
  launch_rows(kernels_.cell, step);
  if (job.traits.link == Link::product) {
    job.multiply_step(step, inner_operand, weight_hh.from_row(first_width).transposed(), inner_product,
                      hidden, hidden);
    launch_rows(kernels_.link, step);
  }
  if (spec.projection) {
    job.multiply_step(step, inner_operand, weight_hr.transposed(), inner_product, spec.output_size, hidden);
    launch_rows(kernels_.projection, step);
  }
}

void run_forward(Device& device, const Layer& layer, Schedules schedules) {
  Job job(device, layer, schedules);
  if (layer.sequence.lengths) {
    job.launch(length_check_kernel(),
               {.blocks_x = ceil_div(job.batch, kUtilityThreads), .threads = kUtilityThreads},
               job.timeline.sequence);
  }
  ForwardLoop loop(job);
  for (int d = 0; d < layer.spec.directions; ++d) {
    loop.set_state(d, layer.directions[d].h0, layer.directions[d].c0);
    if (layer.saving == Saving::records) loop.record_to(d, job.saved_records(d));
  }
  for (int64_t index = 0; index < job.chunk_count(loop.plan); ++index) {
    const Chunk chunk = job.chunk(loop.plan, index);
    if (layer.saving == Saving::checkpoints) loop.save_checkpoint(chunk);
    loop.run(chunk);
  }
}

}  // namespace fused_rnn::cuda
