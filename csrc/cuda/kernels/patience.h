// Bounds a thread's waits for other blocks, so that a lost message cannot hang the GPU.
#pragma once

#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

// Far longer than any step, even under a sanitizer.
constexpr int kPatienceTicks = 20 * kTicksPerSecond, kProofPatienceTicks = kTicksPerSecond;

// One for each thread and launch:  for (int ticks = 0; !has_come() && patience.lasts(ticks);) continue;
//
// A wait that runs out fails a device-side assertion. That ends the process's use of the GPU, so a proof
// gives a `stalled` flag to set instead, and the kernel then runs to its end on whatever data it has.
class Patience {
 public:
  FUSED_DEVICE explicit Patience(int* const& stalled) : stalled_(stalled) {}

  // It counts the changes of the clock that the thread has seen, so any time spent preempted is one tick.
  FUSED_DEVICE bool lasts(int& ticks) {
    ticks += (ticks ^ clock_ticks()) & 1;
    if (!ran_out_ && ticks <= (stalled_ ? kProofPatienceTicks : kPatienceTicks)) return true;
    FUSED_ASSERT(stalled_ != nullptr,
                 "fused_rnn: a block waited in vain for another. Please report this; "
                 "FUSED_RNN_CUDA_SCHEDULE=tiled avoids such waits");
    if (stalled_) *stalled_ = 1;
    ran_out_ = true;
    return false;
  }

  FUSED_DEVICE bool ran_out() const { return ran_out_; }

 private:
  int* const& stalled_;  // refers to the kernel's parameter, and so needs no register
  bool ran_out_ = false;
};

}  // namespace fused_rnn::cuda
