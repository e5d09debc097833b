// Both passes of a tiny layer, whose units would leave most of a vector empty. Its buffers are transposed: a
// row for each unit, with the batch along it. The weights are then a product's left operand, and a stage's
// "units" are batch rows. Records keep their usual order, so either pass may follow the other kind.
#pragma once

#include "cpu/passes/backward.h"

namespace fused_rnn::cpu {

class AcrossBatchWorker : private Worker {
 public:
  // For the forward pass, without `gradients`. It has no slices, so there is never a leader.
  AcrossBatchWorker(const Job& job, Arena& arena, int thread, const AcrossBatchWorker* leader,
                    const LayerGradients* gradients = nullptr,
                    const BackwardWorker::Targets* targets = nullptr);

  void run();

 private:
  // W_ih with b_ih as its last column, or W_hh with b_hh as its first. The operands have a row of ones there.
  struct Side {
    Weight matrix, bias;
    int64_t width, first_operand, first_column, bias_column;
    Block weights;         // (G*H, width + 1)
    Block gates;           // (G*H, tokens): the product, or its adjoint
    Matrix right;          // the operands, or the adjoint
    Block sums, gradient;  // shaped as `weights`: what has yet to be added to the total, and that
  };

  void load_weights(Side& side) const;
  void load(const Block& to, const Rows& from, int64_t units) const;
  void store(const Rows& to, const Block& from, int64_t units) const;
  void claim(const Rows& rows, int64_t units) const;
  Stage stage_at(const Block& operands) const;

  void forward_block();
  void backward_block();
  void retreat(int64_t step, int64_t token);
  void add_gradients(int64_t tokens);
  void store_gradients(const Side& side) const;

  const int64_t hidden_, gate_rows_;
  Block operands_;  // (I + 1 + a record, tokens): x, ones, and then h, c and what the cell keeps
  Side sides_[2];

  const LayerGradients* const gradients_;
  const BackwardWorker::Targets *const team_targets_, *targets_ = nullptr;
  const DirectionGradients* given_ = nullptr;
  Block d_states_[kMostStates], moved_, ignored_sums_;
  bool first_chunk_ = true;
};

}  // namespace fused_rnn::cpu
