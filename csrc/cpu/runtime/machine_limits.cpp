#include "cpu/runtime/machine_limits.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "cpu/plan/plan.h"
#include "cpu/runtime/team.h"

namespace fused_rnn::cpu {
namespace {

// The best of several runs of work(thread), which returns how much it did.
template <class Work>
double best_rate(int threads, Work work) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int run = 0; run < 7; ++run) {
    std::atomic<int64_t> total = 0;
    const auto start = Clock::now();
    run_together(threads, threads, [&](int thread) { total += work(thread); });
    best = std::max(best, total / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

double peak_flops(DType dtype, int threads) {
  const MatrixKernels& kernels = *current_kernels(dtype).matrix;
  return best_rate(std::clamp(threads, 1, available_cores()), [&](int) { return kernels.spin(1 << 20); });
}

double read_bandwidth(int64_t bytes, int threads) {
  threads = std::clamp(threads, 1, available_cores());
  const LaneKernels& kernels = *current_kernels(DType::float32).lane;
  const int64_t part = round_up(std::max<int64_t>(bytes / threads, 1), 256),
                passes = ceil_div(64 << 20, part);
  Arena arena;
  char* data = arena.allocate(part * threads);
  std::memset(data, 1, part * threads);
  return best_rate(threads, [&](int thread) {
    for (int64_t pass = 0; pass < passes; ++pass) kernels.scan(data + thread * part, part);
    return passes * part;
  });
}

}  // namespace fused_rnn::cpu
