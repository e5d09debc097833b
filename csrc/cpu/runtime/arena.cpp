#include "cpu/runtime/arena.h"

#include <algorithm>
#include <cstring>

namespace fused_rnn::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMostKept = 0;  // every buffer gets bounds of its own
#else
constexpr int64_t kMostKept = 64 << 20;
#endif

}  // namespace

char* Arena::allocate(int64_t bytes) {
  if (kept_.size < wanted_) kept_ = {}, kept_ = {fresh_pages(wanted_)};
  const int64_t padded = round_up(bytes, kLineAlignment);
  const auto has_room = [&](const Slab& slab) { return slab.used + padded < slab.size; };
  const auto other = std::ranges::find_if(overflow_, has_room);
  Slab* slab = has_room(kept_) ? &kept_ : other != overflow_.end() ? &*other : nullptr;
  if (!slab)
    slab =
        &overflow_.emplace_back(Slab{fresh_pages(kMostKept ? std::max<int64_t>(padded, 32 << 10) : bytes)});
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
  int64_t needed = kept_.used + kLineAlignment;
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
