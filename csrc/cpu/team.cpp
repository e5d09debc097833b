#include "cpu/team.h"

#include <sched.h>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <thread>

namespace fused_rnn::cpu {
namespace {

// Gradients fade to denormals over long sequences, and many processors take a hundred cycles over each.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  ~FlushDenormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FZ
  static uint64_t mode() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif
  const uint64_t saved_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

#ifdef _OPENMP
const bool kHasOpenMP = true;
#else
const bool kHasOpenMP = false;
#endif

int available_cores() {
#ifdef _OPENMP
  // Unlike this thread's affinity mask, the count is right when OpenMP has pinned the thread.
  static const int cores = omp_get_num_procs();
  return cores;
#else
  return 1;
#endif
}

int run_together(int count, [[maybe_unused]] int pool_size, void (*work)(void*, int), void* context) {
  const auto run = [&](int i) {
    const FlushDenormals flush;
    work(context, i);
  };
  if (count == 1) return run(0), 1;
  int offered = 1;
#ifdef _OPENMP
  // Always torch's own number: asking for another makes OpenMP end threads and start them again.
#pragma omp parallel num_threads(std::max(count, pool_size))
  {
    const int i = omp_get_thread_num(), size = omp_get_num_threads();
    if (i == 0) offered = size;
    if (i < count && count <= size) run(i);
  }
#endif
  return offered;
}

Barrier::Barrier(Arena& arena, int members) : members_(members) {
  if (members == 1) return;
  counters_ = arena.allocate<Counter>(members);
  std::uninitialized_default_construct_n(counters_, members);
}

Barrier Barrier::for_member(int member) const {
  Barrier place = *this;
  place.member_ = member;
  return place;
}

void Barrier::wait_for_others() const {
  // Tens of microseconds. Yielding sooner hands a whole time slice to any other busy process.
  constexpr int kSpinsBeforeYielding = 2000;
  const uint64_t round = own().load(std::memory_order_relaxed);
  int spins = 0;
  for (int other = 0; other < members_; ++other) {
    while (counters_[other].arrivals.load(std::memory_order_acquire) < round) {
      if (spins < kSpinsBeforeYielding) {
        ++spins, relax();
      } else {
        std::this_thread::yield();
      }
    }
  }
}

}  // namespace fused_rnn::cpu
