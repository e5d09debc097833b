// The host twin of csrc/cuda/primitives/thread.h.
#pragma once

#include "machine.h"

#define FUSED_DEVICE inline
#define FUSED_KERNEL(threads, blocks_per_sm)
#define FUSED_PARAMS(Type) const Type&
#define FUSED_PARAMS_TYPE(Type) const Type&
#define FUSED_UNROLL
#define FUSED_NO_UNROLL
#define FUSED_ASSERT(condition, message) ((condition) ? void() : host::fault(message))

namespace fused_rnn::cuda {

using host::architecture;
inline void require_architecture(int oldest) {
  if (architecture() < oldest) host::fault("a kernel ran on too old a card");
}

inline int thread_index() { return host::position->thread; }
inline int thread_count() { return host::position->threads; }
inline int block_x() { return host::position->block_x; }
inline int block_y() { return host::position->block_y; }
inline int block_z() { return host::position->block_z; }
inline int pinned(int value) { return value; }
template <class T>
T* pinned_global(T* pointer) {
  return pointer;
}

template <class T = char>
T* shared_memory(int offset = 0) {
  return reinterpret_cast<T*>(host::position->shared + offset);
}

constexpr int kTicksPerSecond = 4;
using host::clock_ticks, host::sync_block;

inline void sync_warp() {
  host::with_warp(nullptr, [](void* const*) {});
}

template <class Real>
Real shuffle_xor(Real value, int lane_mask) {
  struct Lane {
    Real given, received;
    int mask;
  } own{value, value, lane_mask};
  host::with_warp(&own, [](void* const* lanes) {
    for (int i = 0; i < kWarpSize; ++i) {
      Lane& lane = *static_cast<Lane*>(lanes[i]);
      lane.received = static_cast<Lane*>(lanes[i ^ lane.mask])->given;
    }
  });
  return own.received;
}

// Launches do not overlap here.
inline void wait_for_previous_launch() {}
inline void let_next_launch_start() {}

}  // namespace fused_rnn::cuda
