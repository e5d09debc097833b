#include "cpu/runtime/team.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <thread>

// The OpenMP runtime that torch has loaded, by the entry points that GCC's, LLVM's and Intel's all have.
// Compiling with -fopenmp could bring in another, whose spinning threads would compete with torch's.
extern "C" {
__attribute__((weak)) void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
__attribute__((weak)) int omp_get_thread_num();
__attribute__((weak)) int omp_get_num_threads();
__attribute__((weak)) int omp_get_num_procs();
}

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

bool has_openmp() { return GOMP_parallel != nullptr; }

int available_cores() {
  using Clock = std::chrono::steady_clock;
  thread_local int count = 1;
  thread_local Clock::time_point stale_from;
  // It is a system call, which a short layer would notice.
  if (const Clock::time_point now = Clock::now(); now >= stale_from && has_openmp()) {
    // Unlike this thread's affinity mask, the count is right when OpenMP has pinned the thread.
    count = omp_get_num_procs();
    stale_from = now + std::chrono::milliseconds(1);
  }
  return count;
}

int run_together(int count, int pool_size, void (*work)(void*, int), void* context) {
  const auto run = [=](int i) {
    const FlushDenormals flush;
    work(context, i);
  };
  int offered = 1;
  auto body = [&offered, run, count] {
    const int i = omp_get_thread_num(), size = omp_get_num_threads();
    if (i == 0) offered = size;
    if (i < count && count <= size) run(i);
  };
  if (count == 1) {
    run(0);
  } else if (has_openmp()) {
    // Always torch's own number: asking for another makes OpenMP end threads and start them again.
    GOMP_parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body,
                  std::max(count, pool_size), 0);
  }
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
