// Working memory for one call.
#pragma once

#include <type_traits>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/pages.h"

namespace fused_rnn::cpu {

class Arena {
 public:
  // Uninitialised, and on cache lines of its own. Throws std::runtime_error when memory runs out.
  char* allocate(int64_t bytes);

  // For types that need no destructor.
  template <class T>
  T* allocate(int64_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }

  // Rows of gates * units adjacent elements.
  Block rows(int64_t count, int64_t gates, int64_t units, DType dtype);

  // Ends every allocation. A bounded amount stays mapped for the next call.
  void rewind();

 private:
  struct Slab : Pages {
    int64_t used = 0;
  };

  Slab kept_;
  std::vector<Slab> overflow_;
  int64_t wanted_ = 0;  // the size that kept_ is to have
};

// The calling thread's arena, for one scope.
class ScopedArena {
 public:
  ScopedArena();
  ~ScopedArena() { arena_.rewind(); }
  operator Arena&() const { return arena_; }

 private:
  Arena& arena_;
};

}  // namespace fused_rnn::cpu
