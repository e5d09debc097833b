#include "cuda/backward.h"

#include <optional>

#include "cuda/forward.h"
#include "cuda/gradients.h"

namespace fused_rnn::cuda {
namespace {

// Walks time backwards, and leaves each chunk's gate adjoints for Gradients.
class BackwardLoop : public TimeLoop<BackwardParams> {
 public:
  BackwardLoop(Job& work, const LayerGradients& gradients) : TimeLoop(work) {
    for (int d = 0; d < spec.directions; ++d) {
      const DirectionGradients& given = gradients.directions[d];
      BackwardTrack& track = params.tracks[d];
      track.d_output = given.output ? in_layer_dtype(given.output, spec.output_size) : zeros();
      track.d_h_states = in_layer_dtype(given.history[kH], spec.output_size);
      track.d_c_states = in_layer_dtype(given.history[kC], spec.hidden_size);
      track.d_h0 = given.initial[kH];
      track.d_c0 = given.initial[kC];
      params.has_extras |= given.history[kH] || given.history[kC];
      if (given.initial[kH] || given.initial[kC]) reaches_initial_state_ = true;
      for (int s = 0; s < job.traits.states; ++s)
        job.copy_rows(given.final[s], states[s].batch(d), spec.width_of(s));
      job.copy_rows({}, operand.batch(d), 0);
    }
    if (!is_stepwise()) return;
    kernels_ = stepwise_backward_kernels(spec);
    if (spec.layer_norm) allocate_scratch(2 * job.gate_width);
    if (job.traits.link != Link::none) d_link_ = job.allocate_dense(job.real, job.batch, params.inner_stride);
    point(&BackwardTrack::d_link, d_link_);
  }

  void run(Chunk chunk, const Records& records, const Adjoints& adjoints) {
    std::copy_n(adjoints.row_sums_at, kWeightCount, params.row_sums_at);
    params.row_sums_stride = int(adjoints.row_sums.stride);
    point(&BackwardTrack::row_sums, adjoints.row_sums);
    enter(chunk, records);
    for (int d = 0; d < spec.directions; ++d) {
      params.tracks[d].d_a = token_rows(adjoints.a.batch(d));
      params.tracks[d].d_e = token_rows(adjoints.e.batch(d));
      params.tracks[d].d_projected = token_rows(adjoints.projected.batch(d));
    }
    const int64_t last = chunk.first + chunk.steps - 1;
    const bool finishes = chunk.first == 0 && reaches_initial_state_;
    if (!is_stepwise()) return launch_tiles(last, chunk.steps + finishes);
    for (int64_t step = last; step >= chunk.first; --step) run_step(step);
    if (finishes) launch_rows(kernels_.initial_state, -1);
  }

 private:
  // One element, however it is indexed. It spares every step a test.
  View zeros() {
    const View zero{job.device.allocate(size_of(spec.dtype)), spec.dtype, 0, 0, 0};
    job.copy({.to = zero, .rows = 1, .width = 1, .padded_width = 1});
    return zero;
  }

  // Autograd gives that dtype; only a direct call of the op can give another.
  View in_layer_dtype(const View& gradient, int64_t width) {
    if (!gradient || gradient.dtype == spec.dtype) return gradient;
    const int64_t bytes = job.layer.sequence.tokens * width * size_of(spec.dtype);
    const Matrix converted{job.device.allocate(bytes), spec.dtype, width};
    for (int64_t index = 0; index < job.chunk_count(plan); ++index) {
      const Span span = job.span(job.chunk(plan, index), 0);
      job.copy_tokens(gradient, span, converted.from_row(span.first_token), width);
    }
    return job.sequence_view(converted);
  }

  void run_step(int64_t step) {
    const int64_t hidden = spec.hidden_size, first_width = job.traits.first_gates * hidden;
    if (spec.projection) {
      launch_rows(kernels_.projection, step);
      job.multiply_step(step, inner_operand, weight_hr, inner_product, hidden, spec.output_size);
    }
    if (job.traits.link == Link::product) {
      launch_rows(kernels_.link, step);
      job.multiply_step(step, operand.shifted(first_width), weight_hh.from_row(first_width), d_link_, hidden,
                        hidden);
    }
    launch_rows(kernels_.cell, step, spec.layer_norm);
    if (step > 0 || reaches_initial_state_) {
      job.multiply_step(step, operand, weight_hh, product, spec.output_size, first_width);
    }
  }

  BackwardKernels kernels_;
  Matrix d_link_;
  bool reaches_initial_state_ = false;
};

// Makes a chunk's records again from the checkpoint that begins it.
class Recomputer {
 public:
  explicit Recomputer(Job& job)
      : job_(job),
        loop_(job),
        buffer_(job.allocate_dense(job.spec.dtype, job.chunk_tokens(loop_.plan),
                                   job.record.size / size_of(job.spec.dtype))) {}

  const Matrix& gate_buffer() const { return loop_.gate_buffer(); }

  Records run(Chunk chunk) {
    Records records;
    for (int d = 0; d < job_.spec.directions; ++d) {
      records.at(d) = buffer_.batch(d);
      loop_.set_states(d, job_.checkpoint(d, chunk));
    }
    loop_.run(chunk, records);
    return records;
  }

 private:
  Job& job_;
  ForwardLoop loop_;
  const Matrix buffer_;
};

}  // namespace

void run_backward(Device& device, const Layer& layer, const LayerGradients& wanted, const Plans& plans) {
  Job job(device, layer, plans);
  BackwardLoop loop(job, wanted);
  std::optional<Recomputer> recomputer;
  if (layer.saving == Saving::checkpoints) recomputer.emplace(job);
  Gradients gradients(job, loop.plan, wanted, recomputer ? recomputer->gate_buffer() : Matrix{});
  for (int64_t index = job.chunk_count(loop.plan) - 1; index >= 0; --index) {
    const Chunk chunk = job.chunk(loop.plan, index);
    const Records records = recomputer ? recomputer->run(chunk) : job.saved_records(chunk);
    loop.run(chunk, records, gradients.adjoints());
    gradients.add(chunk, records);
  }
  gradients.finish();
}

}  // namespace fused_rnn::cuda
