// Threads: starting them, and waiting for one another.
#pragma once

#include <atomic>
#include <cstdint>

#include "cpu/runtime/arena.h"

namespace fused_rnn::cpu {

// Whether torch has loaded an OpenMP runtime. Without one, everything runs on the calling thread.
bool has_openmp();

// The processors that this process may run on, as of the last millisecond.
int available_cores();

// Calls work(context, i) for each i < count, all at once and with denormals flushed to zero, on an OpenMP
// pool of `pool_size` threads. Returns the number of threads on offer: if that is below `count`, nothing ran.
int run_together(int count, int pool_size, void (*work)(void*, int), void* context);

template <class Work>
int run_together(int count, int pool_size, Work work) {
  return run_together(
      count, pool_size, [](void* context, int i) { (*static_cast<Work*>(context))(i); }, &work);
}

// One thread's place at a barrier. Each thread writes only its own counter, so arriving never waits.
class Barrier {
 public:
  // Member 0's place at a new barrier.
  Barrier(Arena& arena, int members);
  Barrier for_member(int member) const;

  void arrive() const {
    if (members_ > 1) own().store(own().load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }
  void wait() const {
    if (members_ > 1) wait_for_others();
  }
  void meet() const { arrive(), wait(); }

 private:
  struct alignas(128) Counter {
    std::atomic<uint64_t> arrivals{0};
  };
  std::atomic<uint64_t>& own() const { return counters_[member_].arrivals; }
  void wait_for_others() const;

  Counter* counters_ = nullptr;
  int members_, member_ = 0;
};

}  // namespace fused_rnn::cpu
