// Bounds a thread's waits for other blocks, so that a lost message cannot hang the GPU.
#pragma once

#include "cuda/params.h"
#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

// One for each thread and launch. A wait that runs out fails a device-side assertion. That ends the process's
// use of the GPU, so a proof gives a `stalled` flag to set instead, and the kernel then runs to its end on
// whatever data it has.
class Patience {
 public:
  FUSED_DEVICE explicit Patience(const StepParams& params) : p(params) {}

  // It counts the changes of the clock that the thread has seen, so any time spent preempted is one tick.
  template <class Test>
  FUSED_DEVICE void wait_until(Test&& has_come) {
    for (unsigned ticks = 0; !has_come();) {
      ticks += (ticks ^ clock_ticks()) & 1;
      if (ran_out_ || ticks / kTicksPerSecond >= p.patience_seconds) return give_up();
    }
  }

  FUSED_DEVICE bool ran_out() const { return ran_out_; }

 private:
  FUSED_DEVICE void give_up() {
    FUSED_ASSERT(p.stalled != nullptr,
                 "fused_rnn: a block waited in vain for another. Please report this; "
                 "FUSED_RNN_CUDA_SCHEDULE=tiled avoids such waits");
    if (p.stalled) *p.stalled = 1;
    ran_out_ = true;
  }

  const StepParams& p;
  bool ran_out_ = false;
};

}  // namespace fused_rnn::cuda
