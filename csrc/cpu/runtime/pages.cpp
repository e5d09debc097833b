#include "cpu/runtime/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/problem.h"

namespace fused_rnn::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20, kMostRecycled = 256 << 20;

void advise_huge([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t start = reinterpret_cast<intptr_t>(data);
  const int64_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Huge pages also keep packed weights from colliding in the physically indexed caches.
bool wants_huge_pages([[maybe_unused]] int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  return false;  // keeps the bounds exact
#else
  return bytes >= kHugePage / 8;
#endif
}

std::runtime_error out_of_memory(int64_t bytes) {
  return std::runtime_error("fused_rnn: can't allocate memory: " + std::to_string(bytes) +
                            " bytes of working space");
}

// Only ever tried, never waited for: after a fork, its holder may not exist.
std::mutex recycling;
std::vector<Pages>& recycled = *new std::vector<Pages>;  // tensors may be freed after static destructors

}  // namespace

Pages fresh_pages(int64_t bytes) {
  const bool huge = wants_huge_pages(bytes);
  if (huge) bytes = round_up(bytes, kHugePage);
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kLineAlignment, std::max<int64_t>(bytes, 1)) != 0)
    throw out_of_memory(bytes);
  advise_huge(data, bytes);
  return {std::unique_ptr<char, Pages::Free>(static_cast<char*>(data)), bytes};
}

Pages recycled_pages(int64_t bytes) {
  if (const std::unique_lock lock{recycling, std::try_to_lock}) {
    const auto best = std::ranges::lower_bound(recycled, bytes, {}, &Pages::size);
    if (best != recycled.end() && best->size <= 4 * bytes) {
      Pages pages = std::move(*best);
      recycled.erase(best);
      return pages;
    }
    recycled.clear();
  }
  return fresh_pages(bytes);
}

void recycle(Pages pages) {
  const std::unique_lock lock{recycling, std::try_to_lock};
  if (!lock) return;
  int64_t total = pages.size;
  for (const Pages& kept : recycled) total += kept.size;
  if (total > kMostRecycled) return;
  const auto place = std::ranges::lower_bound(recycled, pages.size, {}, &Pages::size);
  recycled.insert(place, std::move(pages));
}

TightPages tight_pages(int64_t bytes) {
  if (!wants_huge_pages(bytes)) return {fresh_pages(bytes).data, bytes};
  const int64_t whole = round_up(bytes, kHugePage), mapped = whole + kHugePage;
  void* const mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw out_of_memory(bytes);
  char *const begin = static_cast<char*>(mapping),
              *const data = begin + (-reinterpret_cast<uintptr_t>(mapping) & (kHugePage - 1)),
              *const end = data + round_up(bytes, sysconf(_SC_PAGESIZE));
  advise_huge(data, whole);
  // The last huge page is faulted in before it is cut, so what remains of it is still contiguous.
  *static_cast<volatile char*>(end - 1) = 0;
  if (begin < data) munmap(begin, data - begin);
  munmap(end, begin + mapped - end);
  return {{data, [bytes](char* data) { munmap(data, bytes); }}, bytes};
}

TightPages tight_or_shared_pages(int64_t bytes) {
  if (!wants_huge_pages(2 * bytes) || bytes > kHugePage / 4) return tight_pages(bytes);
  thread_local std::weak_ptr<char> current;
  thread_local int64_t used = 0;
  std::shared_ptr<char> page = current.lock();
  if (!page || used + bytes > kHugePage) current = page = tight_pages(kHugePage).data, used = 0;
  char* const data = page.get() + used;
  used += round_up(bytes, kLineAlignment);
  return {{page, data}, bytes};
}

void prefer_huge_pages(void* data, int64_t bytes) {
  // glibc maps anything this large afresh. Smaller buffers mostly come from its heap, already faulted in.
  if (bytes >= 32 << 20) advise_huge(data, bytes);
}

}  // namespace fused_rnn::cpu
