// Large buffers. Faulting fresh pages in can cost a tenth of a training step, so some are used again.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

namespace fused_rnn::cpu {

constexpr int64_t kLineAlignment = 128;  // processors fetch cache lines in pairs

struct Pages {
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data;
  int64_t size = 0;
};

// At least `bytes`, uninitialised. Throws std::runtime_error when memory runs out.
Pages fresh_pages(int64_t bytes);

// The same, but from among the recycled ones if any fit. If none does, they are all freed first.
Pages recycled_pages(int64_t bytes);
// Keeps the pages for recycled_pages, up to a bound on their total.
void recycle(Pages pages);

// Memory for weights that stay. It lies in huge pages like the above, but holds none beyond its size.
struct TightPages {
  std::shared_ptr<char> data;
  int64_t size = 0;
};
// Both throw std::runtime_error when memory runs out.
TightPages tight_pages(int64_t bytes);
// Small buffers share a whole huge page instead: in small pages, reading them from the second cache takes a
// fifth longer.
TightPages tight_or_shared_pages(int64_t bytes);

// For a buffer of someone else's that is about to be filled.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace fused_rnn::cpu
