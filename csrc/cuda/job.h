// What both passes over one layer need on the host: its tokens, its memory, and operands fit for cuBLAS.
#pragma once

#include <array>
#include <vector>

#include "cuda/kernels.h"
#include "cuda/plan.h"

namespace fused_rnn::cuda {

// The steps [first, first + steps) of every direction.
struct Chunk {
  int64_t first, steps;
};

// What a chunk covers in one direction.
struct Span {
  int64_t first_time, times, first_token, tokens;
};

// A chunk's records in each direction, as rows of the layer's dtype.
using Records = std::array<Matrix, 2>;

// The states of the rows that a chunk's first step has.
struct Checkpoint {
  View states[kMostStates];
  int64_t rows = 0;
};

// One weight matrix of every direction.
struct WeightMatrices {
  std::array<Matrix, 2> of;
  bool batched = false;  // of[0].batch(1) is of[1]

  WeightMatrices from_row(int64_t row) const { return {{of[0].from_row(row), of[1].from_row(row)}, batched}; }
  WeightMatrices transposed() const { return {{of[0].transposed(), of[1].transposed()}, batched}; }
};

class Job {
 public:
  Job(Device& gpu, const Layer& work, const Plans& plans);
  ~Job() { device.release(); }
  Job(const Job&) = delete;

  const Plan& plan(Pass pass) const { return pass == Pass::forward ? plans_.forward : plans_.backward; }
  int64_t chunk_count(const Plan& plan) const { return ceil_div(layer.sequence.steps, plan.chunk_steps); }
  Chunk chunk(const Plan& plan, int64_t index) const;
  int64_t chunk_tokens(const Plan& plan) const;  // at most
  Span span(Chunk chunk, int direction) const;

  // (D, rows, width), uninitialised, with aligned rows.
  Matrix allocate(DType dtype, int64_t rows, int64_t width);
  // The same, without padding.
  Matrix allocate_dense(DType dtype, int64_t rows, int64_t width);
  View sequence_view(const Matrix& tokens) const;
  Records saved_records(Chunk chunk) const;
  Checkpoint checkpoint(int direction, Chunk chunk) const;

  // Copies wait for each other, to share a launch. Whatever else goes through a Job flushes them first.
  void copy(const Copy& job);
  void copy_rows(const View& from, const Matrix& to, int64_t width);
  void copy_tokens(const View& from, const Span& span, const Matrix& to, int64_t width,
                   const void* mask = nullptr);
  void flush_copies();

  template <class Params>
  void launch(Kernel<Params> kernel, const Launch& shape, const Params& params) {
    flush_copies();
    device.launch(kernel, shape, params);
  }
  void multiply(Gemm gemm);
  // For each direction, c = a times the weights, over the rows that `step` has.
  void multiply_step(int64_t step, const Matrix& a, const WeightMatrices& weights, const Matrix& c, int64_t n,
                     int64_t k);

  // The weights as they lie, or a copy where cuBLAS gains by it.
  WeightMatrices weights(Weight which);
  // The span's inputs likewise, or where it needs one. With `clean`, padding reads as zeros.
  Matrix inputs(const Plan& plan, const Span& span, bool clean);

  Device& device;
  const Layer& layer;
  const Spec& spec;
  const CellTraits traits;
  const RecordLayout record;
  const DType real;
  const int64_t batch, gate_width;  // B, G*H
  Timeline timeline;

 private:
  int64_t first_token(int64_t t) const { return first_tokens_.empty() ? t * batch : first_tokens_[t]; }
  void upload_first_tokens();

  const Plans plans_;
  std::vector<int64_t> first_tokens_;
  CopyParams copies_;
  int copy_count_ = 0;
  Matrix staged_inputs_;
  int64_t staged_time_ = -1, staged_times_ = 0;
};

}  // namespace fused_rnn::cuda
