// A stepwise block's share of one batch row, and sums over the row for layer norm.
#pragma once

#include "core/norm.h"
#include "cuda/kernels.h"
#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {

template <class Params>
FUSED_DEVICE Site site_of_block(const Params& p) {
  return site_at(p.timeline, block_y() == 1, moment_of_step(p, block_y(), p.step), block_x());
}

// With Norm a block has a whole row. A thread meets the same units in every phase, so it may read back its
// own writes without a barrier. Otherwise a thread has one unit, which takes half the registers of a loop.
template <bool Norm, class Body>
FUSED_DEVICE void for_own_units(int count, Body&& body) {
  if constexpr (Norm) {
    FUSED_NO_UNROLL
    for (int unit = thread_index(); unit < count; unit += thread_count()) body(unit);
  } else if (const int unit = block_z() * thread_count() + thread_index(); unit < count) {
    body(unit);
  }
}

// Replaces each thread's sums with the means over a row of `count`. The block must hold the whole row.
template <class Real, int N>
FUSED_DEVICE void average_over_row(Real (&sums)[N], int count) {
  static_assert(N * (kMaxRowThreads / kWarpSize) * sizeof(Real) <= kRowSharedBytes);
  Real* warp_sums = shared_memory<Real>();
  FUSED_UNROLL
  for (int i = 0; i < N; ++i) {
    FUSED_UNROLL
    for (int mask = kWarpSize / 2; mask; mask /= 2) sums[i] += shuffle_xor(sums[i], mask);
    if (thread_index() % kWarpSize == 0) warp_sums[thread_index() / kWarpSize * N + i] = sums[i];
    sums[i] = 0;
  }
  sync_block();
  FUSED_NO_UNROLL
  for (int warp = 0; warp < thread_count() / kWarpSize; ++warp) {
    FUSED_UNROLL
    for (int i = 0; i < N; ++i) sums[i] += warp_sums[warp * N + i];
  }
  sync_block();
  FUSED_UNROLL
  for (int i = 0; i < N; ++i) sums[i] /= count;
}

template <class Real>
struct Moments {
  Real mean = 0, scale = 1;
};

// Of N rows at once, in two passes. value(i, index) is an element of row i.
template <class Real, int N, class Value>
FUSED_DEVICE void find_moments(int count, Moments<Real> (&moments)[N], Value&& value) {
  Real means[N] = {}, variances[N] = {};
  for_own_units<true>(count, [&](int index) {
    FUSED_UNROLL
    for (int i = 0; i < N; ++i) means[i] += value(i, index);
  });
  average_over_row(means, count);
  for_own_units<true>(count, [&](int index) {
    FUSED_UNROLL
    for (int i = 0; i < N; ++i) {
      const Real deviation = value(i, index) - means[i];
      variances[i] += deviation * deviation;
    }
  });
  average_over_row(variances, count);
  FUSED_UNROLL
  for (int i = 0; i < N; ++i) moments[i] = {means[i], 1 / sqrt(variances[i] + Real(kNormEpsilon))};
}

}  // namespace fused_rnn::cuda
