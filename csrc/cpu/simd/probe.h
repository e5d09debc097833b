// Loops that run at the machine's limits, for the benchmark to compare against.
#pragma once

#include "cpu/simd/operands.h"

namespace fused_rnn::cpu {
namespace {

template <class Operands>
double spin(int64_t rounds) {
  using Real = typename Operands::Real;
  constexpr int count = kTileRows * kPanelVectors;
  volatile Real opaque = 0.37;
  Vec<Real> sums[count];
  const Vec<Real> factor = splat<Real>(opaque * 1e-12);
  FUSED_UNROLL
  for (int i = 0; i < count; ++i) sums[i] = splat<Real>(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    FUSED_UNROLL
    for (int i = 0; i < count; ++i) sums[i] = Operands::multiply_add(sums[i], sums[i], factor);
  }
  FUSED_UNROLL
  for (int i = 0; i < count; ++i) {
    [[maybe_unused]] volatile Vec<Real> used = sums[i];
  }
  return 2.0 * rounds * count * kLanes<Real> * Operands::per_word;
}

inline void scan(const char* data, int64_t bytes) {
  Words seen[4] = {};
  for (const char* end = data + bytes - sizeof seen; data <= end; data += sizeof seen) {
    FUSED_UNROLL
    for (int i = 0; i < 4; ++i) seen[i] |= read<Words>(data + i * kVectorBytes);
  }
  [[maybe_unused]] volatile Words used = seen[0] | seen[1] | seen[2] | seen[3];
}

}  // namespace
}  // namespace fused_rnn::cpu
