// The forward pass over one layer.
#pragma once

#include "cuda/time_loop.h"

namespace fused_rnn::cuda {

void run_forward(Device& device, const Layer& layer, const Plan& plan);

// The backward pass uses this too, to make a chunk's records again from a checkpoint.
class ForwardLoop : public TimeLoop<ForwardParams> {
 public:
  explicit ForwardLoop(Job& work);

  // The gates of a chunk, (D, tokens, G*H). Between chunks it is free for other use.
  const Matrix& gate_buffer() const { return a_; }

  // The rows that the checkpoint lacks start from the initial states.
  void set_states(int direction, const Checkpoint& checkpoint = {});
  void save_checkpoint(Chunk chunk);
  void run(Chunk chunk, const Records& records);  // records without data are not written

 private:
  void run_step(int64_t step);

  const WeightMatrices weight_ih_;
  const Matrix a_;
  ForwardKernels kernels_;
  bool starts_from_zero_ = true;
};

}  // namespace fused_rnn::cuda
