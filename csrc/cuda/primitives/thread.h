// Threads, blocks and launches. This folder holds all that is particular to the GPU; tests/cuda/host has a
// twin of each file, so the kernels run unchanged without one.
#pragma once

#include <assert.h>

#include "cuda/tiling.h"

#define FUSED_DEVICE __device__ __forceinline__
#define FUSED_KERNEL(threads, blocks_per_sm) __global__ __launch_bounds__(threads, blocks_per_sm)
#define FUSED_PARAMS(Type) const __grid_constant__ Type
#define FUSED_PARAMS_TYPE(Type) Type
#define FUSED_UNROLL _Pragma("unroll")
#define FUSED_NO_UNROLL _Pragma("unroll 1")

#ifdef NDEBUG
#error "FUSED_ASSERT checks users' input, so it must not be compiled away"
#endif
// Without the exit, ptxas may take assert for a call that returns, and spill registers to keep them across
// it.
#define FUSED_ASSERT(condition, message) \
  do {                                   \
    if (condition) break;                \
    assert((condition) && message);      \
    asm volatile("exit;");               \
    __builtin_unreachable();             \
  } while (false)

namespace fused_rnn::cuda {

// What the code is being compiled for, as in sm_90.
FUSED_DEVICE int architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

// Ends a kernel that needs a later architecture, so that the rest of it is not compiled.
FUSED_DEVICE void require_architecture(int oldest) {
  if (architecture() >= oldest) return;
  __trap();
  __builtin_unreachable();
}

FUSED_DEVICE int thread_index() { return threadIdx.x; }
FUSED_DEVICE int thread_count() { return blockDim.x; }
FUSED_DEVICE int block_x() { return blockIdx.x; }
FUSED_DEVICE int block_y() { return blockIdx.y; }
FUSED_DEVICE int block_z() { return blockIdx.z; }

// Hides where a value came from. The compiler then keeps it, where it would work it out anew at each use.
FUSED_DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
FUSED_DEVICE T* pinned_global(T* pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// A pinned address in the block's shared memory.
template <class T = char>
FUSED_DEVICE T* shared_memory(int offset = 0) {
  extern __shared__ Piece dynamic_shared[];
  const uint32_t address = pinned(int(__cvta_generic_to_shared(dynamic_shared)) + offset);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A tick is 2^20 cycles of the multiprocessor. The count wraps around.
constexpr int kTicksPerSecond = 1600;
FUSED_DEVICE int clock_ticks() {
  uint32_t cycles;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
  return int(cycles >> 20);
}

FUSED_DEVICE void sync_block() { __syncthreads(); }

// Every lane of the warp must call these two.
FUSED_DEVICE void sync_warp() { __syncwarp(); }

template <class Real>
FUSED_DEVICE Real shuffle_xor(Real value, int lane_mask) {
  return __shfl_xor_sync(0xffffffff, value, lane_mask);
}

// After Launch::early_start, the previous kernel's writes may be read, and its inputs overwritten, only once
// this has returned.
FUSED_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FUSED_DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fused_rnn::cuda
