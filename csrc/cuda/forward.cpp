#include "cuda/forward.h"

namespace fused_rnn::cuda {

ForwardLoop::ForwardLoop(Job& work)
    : TimeLoop(work),
      weight_ih_(job.weights(kWeightIh)),
      a_(job.allocate(spec.dtype, job.chunk_tokens(plan), job.gate_width)) {
  for (int d = 0; d < spec.directions; ++d) {
    const Direction& direction = job.layer.directions[d];
    ForwardTrack& track = params.tracks[d];
    track.h_n = direction.h_n;
    track.c_n = direction.c_n;
    track.h_states = direction.h_states;
    track.c_states = direction.c_states;
    params.has_extras |= direction.h_states || direction.c_states;
    if (direction.h0) starts_from_zero_ = false;
  }
  if (!is_stepwise()) return;
  kernels_ = stepwise_forward_kernels(spec);
  if (job.traits.link != Link::none) allocate_scratch((job.traits.first_kept + 1) * spec.hidden_size);
}

void ForwardLoop::set_state(int direction, const View& new_h, const View& new_c) {
  job.copy_rows(new_h, h.batch(direction), spec.output_size);
  job.copy({.from = new_h,
            .to = operand.batch(direction).view(),
            .rows = job.batch,
            .width = int(spec.output_size),
            .padded_width = plan.operand_stride,
            .mask = params.tracks[direction].dropout_mask,
            .to_tf32 = plan.tiling.tensor_cores && spec.dtype == DType::float32});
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
  for (int d = 0; d < layer.spec.directions; ++d) {
    loop.set_state(d, layer.directions[d].h0, layer.directions[d].c0);
  }
  for (int64_t index = 0; index < job.chunk_count(loop.plan); ++index) {
    const Chunk chunk = job.chunk(loop.plan, index);
    if (layer.saving == Saving::checkpoints) loop.save_checkpoint(chunk);
    loop.run(chunk, layer.saving == Saving::records ? job.saved_records(chunk) : Records{});
  }
}

}  // namespace fused_rnn::cuda
