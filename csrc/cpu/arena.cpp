#include "cpu/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace fused_rnn::cpu {
namespace {

constexpr int64_t kAlignment = 128;  // processors fetch cache lines in pairs
constexpr int64_t kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMostKept = 0;  // every buffer gets bounds of its own
#else
constexpr int64_t kMostKept = 32 << 20;
#endif

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t start = reinterpret_cast<intptr_t>(data);
  const int64_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Arena::Slab Arena::make_slab(int64_t bytes) {
  // Huge pages also keep packed weights from colliding in the physically indexed caches.
  const bool huge = kMostKept && bytes >= kHugePage / 8;
  if (huge) bytes = round_up(bytes, kHugePage);
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) != 0) {
    throw std::runtime_error("fused_rnn: can't allocate memory: " + std::to_string(bytes) +
                             " bytes of working space");
  }
  prefer_huge_pages(data, bytes);
  return {std::unique_ptr<char, Free>(static_cast<char*>(data)), bytes};
}

char* Arena::allocate(int64_t bytes) {
  if (kept_.size < wanted_) kept_ = make_slab(wanted_);
  const int64_t padded = round_up(bytes, kAlignment);
  Slab* slab = &kept_;
  if (slab->used + padded >= slab->size && !overflow_.empty()) slab = &overflow_.back();
  if (slab->used + padded >= slab->size) {
    slab = &overflow_.emplace_back(make_slab(kMostKept ? std::max<int64_t>(padded, 32 << 10) : bytes));
  }
  slab->used += padded;
  return slab->data.get() + slab->used - padded;
}

Block Arena::rows(int64_t count, int64_t gates, int64_t units, DType dtype) {
  const int64_t gate_bytes = units * size_of(dtype), row_bytes = gates * gate_bytes;
  int64_t stride = round_up(row_bytes, 64);
  if (stride % 512 == 0) stride += 64;  // or the rows of a tile would share a few cache sets
  const Block block{allocate(count * stride), stride, gate_bytes, dtype};
  // Products read bfloat16 in pairs, and a stray NaN would survive its zero weight.
  if (row_bytes % 4 != 0) {
    for (int64_t row = 0; row < count; ++row) std::memset(block.at(row) + row_bytes, 0, 2);
  }
  return block;
}

void Arena::rewind() {
  int64_t needed = kept_.used + kAlignment;
  for (const Slab& slab : overflow_) needed += slab.used;
  overflow_.clear();
  kept_.used = 0;
  wanted_ = std::min(needed, kMostKept);
}

ScopedArena::ScopedArena()
    : arena_([]() -> Arena& {
        thread_local Arena arena;
        return arena;
      }()) {}

}  // namespace fused_rnn::cpu
