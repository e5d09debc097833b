#include "cuda/job.h"

#include <algorithm>
#include <stdexcept>

namespace fused_rnn::cuda {
namespace {

// Kernels count steps, a chunk's tokens and a record's bytes in 32 bits. Offsets into buffers have 64.
constexpr int64_t kMaxExtent = 1 << 27, kMaxHidden = 1 << 22;

// Below these, a copy that only makes cuBLAS faster costs more than it gives.
constexpr int64_t kTokensWorthCopying = 256, kStepsWorthCopying = 4;

bool is_aligned(const Matrix& matrix) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride * size_of(matrix.dtype)) % kAlignment == 0;
}

}  // namespace

Job::Job(Device& gpu, const Layer& work, const Plans& plans)
    : device(gpu),
      layer(work),
      spec(work.spec),
      traits(traits_of(spec)),
      record(record_layout(spec, traits, cuda_record(spec.dtype))),
      real(real_of(spec.dtype)),
      batch(work.sequence.batch),
      gate_width(traits.gates * spec.hidden_size),
      timeline{.sequence = work.sequence, .is_cut = work.sequence.has_padding() || work.sequence.reset},
      plans_(plans) {
  if (std::max({layer.sequence.steps, batch, spec.input_size}) >= kMaxExtent ||
      spec.hidden_size >= kMaxHidden) {
    throw std::runtime_error(
        "fused_rnn: on CUDA, steps, batch and input size must be below 2**27, and hidden size below 2**22");
  }
  timeline.sequence.batch_sizes = nullptr;
  if (layer.sequence.batch_sizes) upload_first_tokens();
  if (layer.sequence.lengths) launch(length_check_kernel(), utility_launch(batch), timeline.sequence);
}

void Job::upload_first_tokens() {
  const int64_t count = layer.sequence.steps + 1;
  first_tokens_.resize(count);
  for (int64_t t = 1; t < count; ++t)
    first_tokens_[t] = first_tokens_[t - 1] + layer.sequence.batch_sizes[t - 1];
  auto* table = static_cast<int64_t*>(device.allocate(count * sizeof(int64_t)));
  timeline.first_tokens = table;
  for (int64_t at = 0; at < count; at += UploadParams::kCapacity) {
    UploadParams params{.to = table + at,
                        .count = int(std::min<int64_t>(count - at, UploadParams::kCapacity))};
    std::copy_n(&first_tokens_[at], params.count, params.values);
    launch(upload_kernel(), utility_launch(params.count), params);
  }
}

Chunk Job::chunk(const Plan& plan, int64_t index) const {
  const int64_t first = index * plan.chunk_steps;
  return {first, std::min(plan.chunk_steps, layer.sequence.steps - first)};
}

// Rows only ever drop out, so no chunk has more tokens than the earliest.
int64_t Job::chunk_tokens(const Plan& plan) const { return first_token(plan.chunk_steps); }

Span Job::span(Chunk chunk, int direction) const {
  const int64_t time = direction ? layer.sequence.steps - chunk.first - chunk.steps : chunk.first;
  return {time, chunk.steps, first_token(time), first_token(time + chunk.steps) - first_token(time)};
}

Matrix Job::allocate(DType dtype, int64_t rows, int64_t width) {
  return allocate_dense(dtype, rows, round_up(width, kAlignment / size_of(dtype)));
}

Matrix Job::allocate_dense(DType dtype, int64_t rows, int64_t width) {
  return {device.allocate(spec.directions * rows * width * size_of(dtype)), dtype, width, rows * width};
}

Records Job::saved_records(Chunk chunk) const {
  Records records;
  for (int d = 0; d < spec.directions; ++d) {
    const Matrix all{layer.directions[d].saved, spec.dtype, record.size / size_of(spec.dtype)};
    records.at(d) = all.from_row(span(chunk, d).first_token);
  }
  return records;
}

// Only the checkpoints that begin a chunk are used.
Checkpoint Job::checkpoint(int direction, Chunk chunk) const {
  const Span first = span({chunk.first, 1}, direction);
  const int64_t width = checkpoint_width(spec, traits);
  const int64_t row = checkpoint_row(first.first_time, batch, [&](int64_t t) { return first_token(t); });
  const View all{.data = layer.directions[direction].saved, .dtype = real, .row_stride = width};
  Checkpoint found{.rows = first.tokens};
  for (int s = 0; s < traits.states; ++s) found.states[s] = all.shifted(row * width + s * spec.output_size);
  return found;
}

void Job::copy(const Copy& job) {
  if (copy_count_ == CopyParams::kCapacity) flush_copies();
  copies_.jobs[copy_count_++] = job;
}

void Job::copy_rows(const View& from, const Matrix& to, int64_t width) {
  copy({from, to.view(), batch, int(width), int(to.stride)});
}

void Job::copy_tokens(const View& from, const Span& span, const Matrix& to, int64_t width, const void* mask) {
  copy({from, to.view(), batch, int(width), int(to.stride), mask, span.first_time, span.times,
        span.first_token});
}

View Job::sequence_view(const Matrix& tokens) const {
  View view = tokens.view();
  if (first_tokens_.empty()) view.step_stride = batch * tokens.stride;
  return view;
}

void Job::flush_copies() {
  if (copy_count_ == 0) return;
  int64_t warps = 0;
  for (int i = 0; i < copy_count_; ++i) {
    const Copy& job = copies_.jobs[i];
    warps = std::max(warps,
                     std::max<int64_t>(job.times, 1) * job.rows * ceil_div(job.padded_width, kCopyColumns));
  }
  copies_.timeline = timeline;
  const Launch shape = utility_launch(warps * kWarpSize, copy_count_);
  copy_count_ = 0;
  device.launch(copy_kernel(real), shape, copies_);
}

void Job::multiply(Gemm gemm) {
  flush_copies();
  gemm.allow_tf32 = layer.allow_tf32 && device.limits().architecture >= 80;
  device.multiply(gemm);
}

void Job::multiply_step(int64_t step, const Matrix& a, const WeightMatrices& weights, const Matrix& c,
                        int64_t n, int64_t k) {
  int64_t rows = 0;
  for (int d = 0; d < spec.directions; ++d) rows = std::max(rows, span({step, 1}, d).tokens);
  rows = std::min(batch, round_up(rows, 16));  // cuBLAS searches anew for each shape that it meets
  if (weights.batched) return multiply({a, weights.of[0], c, rows, n, k, spec.directions});
  for (int d = 0; d < spec.directions; ++d) multiply({a.batch(d), weights.of[d], c.batch(d), rows, n, k});
}

WeightMatrices Job::weights(Weight which) {
  const WeightShape shape = weight_shape(spec, traits, which);
  const bool per_step = which != kWeightIh;
  const bool worth_copying =
      per_step ? layer.sequence.steps >= kStepsWorthCopying : layer.sequence.tokens >= kTokensWorthCopying;
  WeightMatrices matrices;
  bool copies = worth_copying && per_step && spec.directions == 2;
  for (int d = 0; d < spec.directions; ++d) {
    const View& view = layer.directions[d].weights[which];
    matrices.of.at(d) = {view.data, view.dtype, view.row_stride};
    copies |= worth_copying && !is_aligned(matrices.of[d]);
  }
  if (!copies) return matrices;
  const Matrix staged = allocate(spec.dtype, shape.rows, shape.columns);
  for (int d = 0; d < spec.directions; ++d) {
    matrices.of.at(d) = staged.batch(d);
    copy({.from = layer.directions[d].weights[which],
          .to = matrices.of[d].view(),
          .rows = shape.rows,
          .width = int(shape.columns),
          .padded_width = int(staged.stride)});
  }
  matrices.batched = true;
  return matrices;
}

Matrix Job::inputs(const Plan& plan, const Span& span, bool clean) {
  const View& input = layer.input;
  const bool packed = !first_tokens_.empty(), by_steps = !packed && batch == 1;
  const Matrix direct{input.data, input.dtype, by_steps ? input.step_stride : input.row_stride};
  const bool evenly_spaced =
      packed || by_steps || layer.sequence.steps == 1 || input.step_stride == batch * input.row_stride;
  const bool fits_cublas =
      input.unit_stride == 1 && spec.input_size <= direct.stride && direct.stride < kMaxExtent;
  if (evenly_spaced && fits_cublas && (is_aligned(direct) || layer.sequence.tokens < kTokensWorthCopying) &&
      !(clean && layer.sequence.has_padding())) {
    return direct.from_row(span.first_token);
  }
  if (!staged_inputs_.data) {
    const int64_t stride = round_up(spec.input_size, kAlignment / size_of(spec.dtype));
    staged_inputs_ = {device.allocate(chunk_tokens(plan) * stride * size_of(spec.dtype)), spec.dtype, stride};
  }
  if (staged_time_ != span.first_time || staged_times_ != span.times) {
    staged_time_ = span.first_time;
    staged_times_ = span.times;
    copy_tokens(input, span, staged_inputs_, spec.input_size);
  }
  return staged_inputs_;
}

}  // namespace fused_rnn::cuda
