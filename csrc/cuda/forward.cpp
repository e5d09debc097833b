#include "cuda/forward.h"

namespace fused_rnn::cuda {

ForwardLoop::ForwardLoop(Job& work)
    : TimeLoop(work),
      weight_ih_(job.weights(kWeightIh)),
      a_(job.allocate(spec.dtype, job.chunk_tokens(plan), job.gate_width)) {
  for (int d = 0; d < spec.directions; ++d) {
    const Direction& direction = job.layer.directions[d];
    ForwardTrack& track = params.tracks[d];
    track.h_n = direction.final[kH];
    track.c_n = direction.final[kC];
    track.h_states = direction.history[kH];
    track.c_states = direction.history[kC];
    params.has_extras |= direction.history[kH] || direction.history[kC];
    if (direction.initial[kH]) starts_from_zero_ = false;
  }
  if (!is_stepwise()) return;
  kernels_ = stepwise_forward_kernels(spec);
  if (job.traits.link != Link::none) allocate_scratch((job.traits.first_kept + 1) * spec.hidden_size);
}

void ForwardLoop::set_states(int direction, const Checkpoint& checkpoint) {
  const auto load = [&](const View* from, int64_t first, int64_t rows) {
    if (rows == 0) return;
    const auto own = [&](const View& view) { return view.shifted(first * view.row_stride); };
    for (int s = 0; s < job.traits.states; ++s) {
      const int width = int(spec.width_of(s));
      job.copy({own(from[s]), own(states[s].batch(direction).view()), rows, width, width});
    }
    job.copy({.from = own(from[kH]),
              .to = own(operand.batch(direction).view()),
              .rows = rows,
              .width = int(spec.output_size),
              .padded_width = plan.operand_stride,
              .mask = job.layer.directions[direction].dropout_mask.shifted(first * spec.output_size).data,
              .to_tf32 = plan.tiling.tensor_cores && spec.dtype == DType::float32});
  };
  load(checkpoint.states, 0, checkpoint.rows);
  load(job.layer.directions[direction].initial, checkpoint.rows, job.batch - checkpoint.rows);
}

void ForwardLoop::save_checkpoint(Chunk chunk) {
  job.flush_copies();  // copies that share a launch have no order
  for (int d = 0; d < spec.directions; ++d) {
    if (chunk.first == 0)
      job.device.fill(job.layer.directions[d].saved, 0,
                      checkpoint_bytes(spec, job.batch, job.layer.sequence.tokens));
    const Checkpoint to = job.checkpoint(d, chunk);
    for (int s = 0; s < job.traits.states; ++s) {
      const int width = int(spec.width_of(s));
      job.copy({states[s].batch(d).view(), to.states[s], to.rows, width, width});
    }
  }
}

void ForwardLoop::run(Chunk chunk, const Records& records) {
  enter(chunk, records);
  for (int d = 0; d < spec.directions; ++d) {
    const Span span = job.span(chunk, d);
    // The ops allocate the output, so its tokens are evenly spaced.
    if (const View& view = job.layer.directions[d].output) {
      const Matrix output{view.data, view.dtype, view.row_stride};
      params.tracks[d].output = token_rows(output.from_row(span.first_token));
    }
    params.tracks[d].a = token_rows(a_.batch(d));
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
  launch_rows(kernels_.cell, step, spec.layer_norm);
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

void run_forward(Device& device, const Layer& layer, const Plan& plan) {
  Job job(device, layer, {.forward = plan});
  ForwardLoop loop(job);
  for (int d = 0; d < layer.spec.directions; ++d) loop.set_states(d);
  for (int64_t index = 0; index < job.chunk_count(loop.plan); ++index) {
    const Chunk chunk = job.chunk(loop.plan, index);
    if (layer.saving == Saving::checkpoints) loop.save_checkpoint(chunk);
    loop.run(chunk, layer.saving == Saving::records ? job.saved_records(chunk) : Records{});
  }
}

}  // namespace fused_rnn::cuda
