// The host twin of csrc/cuda/primitives/memory.h. The machine moves data later and unchecked, so each address
// is touched here, where the sanitizers see it.
#pragma once

#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

inline void touch(const Piece* piece) {
  if (reinterpret_cast<uintptr_t>(piece) % kPieceBytes) host::fault("a misaligned piece");
  for (const volatile uint32_t& word : piece->word) [[maybe_unused]]
    const uint32_t read = word;
}

inline void start_copy(Piece* to, const Piece* from) {
  touch(to);
  touch(from);
  host::start_copy(to, from);
}

inline float load_past_l1(const float* from) { return *from; }

template <class Real>
void add_in_memory(Real* sum, Real term) {
  *sum += term;
}

inline void prefetch(const void* global) {
  [[maybe_unused]] const char read = *static_cast<const volatile char*>(global);
}

inline Piece load_across_grid(const Piece* from) {
  host::poll();
  touch(from);
  return *from;
}

inline void store_across_grid(Piece* to, const Piece& piece) {
  touch(to);
  for (int i = 0; i < 4; ++i) host::store_later(&to->word[i], piece.word[i]);
}

using Barrier = uint64_t;
using host::expect_bytes, host::finish_copies, host::init_barrier, host::sync_cluster;

inline bool phase_ended(Barrier* barrier, int parity) {
  host::poll();
  return host::phase_ended(barrier, parity);
}

inline void send_to_block(int rank, Piece* to, const Piece& piece, Barrier* barrier) {
  host::send_later(rank, to, piece, barrier);
}

}  // namespace fused_rnn::cuda
