// Moving data: from global to shared memory, across the grid, and across a cluster.
#pragma once

#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

FUSED_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// From global to shared memory, past L1. The issuing thread sees the result after finish_copies.
FUSED_DEVICE void start_copy(Piece* to, const Piece* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *to = *from;
#endif
}

FUSED_DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// L1 may hold what an earlier launch, still running on this SM at an early start, read there.
FUSED_DEVICE float load_past_l1(const float* from) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(__cvta_generic_to_global(from)) : "memory");
  return value;
}

// Unlike +=, it does not wait for a load.
template <class Real>
FUSED_DEVICE void add_in_memory(Real* sum, Real term) {
  atomicAdd(sum, term);
}

FUSED_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Relaxed accesses that every block sees in the end. Each word is atomic; the piece is not.
FUSED_DEVICE Piece load_across_grid(const Piece* from) {
  Piece piece;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(piece.word[0]), "=r"(piece.word[1]), "=r"(piece.word[2]), "=r"(piece.word[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return piece;
}

FUSED_DEVICE void store_across_grid(Piece* to, const Piece& piece) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(piece.word[0]), "r"(piece.word[1]), "r"(piece.word[2]), "r"(piece.word[3])
               : "memory");
}

// An mbarrier in shared memory. A phase ends once expect_bytes has been called and that many have come.
using Barrier = uint64_t;

#if __CUDA_ARCH__ >= 900

// Other blocks may use the barrier after the next sync_cluster.
FUSED_DEVICE void init_barrier(Barrier* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUSED_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

FUSED_DEVICE void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Whether the latest phase of this parity has ended. If so, its bytes are visible.
FUSED_DEVICE bool phase_ended(Barrier* barrier, int parity) {
  uint32_t ended;
  asm volatile(
      "{ .reg .pred p;\n"
      "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
      "  selp.b32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return ended;
}

FUSED_DEVICE uint32_t address_in_block(int rank, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Stores to block `rank`'s shared memory and counts the bytes on its barrier. Both are named by their twins
// in the caller's own shared memory.
FUSED_DEVICE void send_to_block(int rank, Piece* to, const Piece& piece, Barrier* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
          address_in_block(rank, to)),
      "r"(piece.word[0]), "r"(piece.word[1]), "r"(piece.word[2]), "r"(piece.word[3]),
      "r"(address_in_block(rank, barrier))
      : "memory");
}

#else  // The planner asks for no cluster before sm_90.

FUSED_DEVICE void init_barrier(Barrier*) { __trap(); }
FUSED_DEVICE void sync_cluster() {}
FUSED_DEVICE void expect_bytes(Barrier*, int) {}
FUSED_DEVICE bool phase_ended(Barrier*, int) { return true; }
FUSED_DEVICE void send_to_block(int, Piece*, const Piece&, Barrier*) {}

#endif

}  // namespace fused_rnn::cuda
