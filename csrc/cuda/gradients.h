// From the time loop's adjoints to the gradients of the input and the weights: large products and column
// sums, a chunk at a time, in a fixed order.
#pragma once

#include "cuda/job.h"

namespace fused_rnn::cuda {

// What the time loop writes. See BackwardTrack.
struct Adjoints {
  Matrix a, e, projected;  // (D, chunk tokens, width)
  Matrix row_sums;         // (D, B, width) reals, summed over all steps
  int row_sums_at[kWeightCount];
};

class Gradients {
 public:
  // `gate_buffer`, if it has data, is borrowed for the adjoint of a.
  Gradients(Job& job, const Plan& plan, const LayerGradients& wanted, const Matrix& gate_buffer);

  const Adjoints& adjoints() const { return adjoints_; }
  void add(Chunk chunk, const Records& records);
  void finish();

 private:
  bool is_wanted(Weight which) const;
  void lay_out_row_sums();
  void add_input(int direction, const Span& span);
  void add_matrices(int direction, const Span& span, const Matrix& records);
  Matrix dropped_h(int direction, const Span& span, const Matrix& h);
  void sum_columns(const std::vector<ColumnSum>& sums);
  void launch_sums(const std::vector<ColumnSum>& sums);

  Job& job_;
  const Spec& spec_;
  const Plan& plan_;
  const LayerGradients& wanted_;
  Adjoints adjoints_;
  WeightMatrices weight_ih_;
  Matrix dropped_h_;
  std::vector<std::pair<void*, int>> part_sums_;  // each with its width
  bool accumulate_ = false, input_is_zeroed_ = false;
};

}  // namespace fused_rnn::cuda
