#pragma once

#include "core/sequence.h"
#include "cpu/kernels.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

template <class Real, bool Backward>
void apply_zoneout(const Zoneout& given) {
  using V = Vec<Real>;
  const Zoneout z = given;
  const uint32_t threshold = zoneout_threshold(z.rate);
  for (int64_t row = 0; row < z.rows; ++row) {
    for_vectors<kLanes<Real>>(z.units, [&](int64_t u, auto count) FUSED_LAMBDA {
      V share = splat(Real(z.rate));
      if (z.keys) {
        const auto draws =
            zoneout_draw(z.keys[row], lane_numbers<Real, uint32_t>() + uint32_t(z.first_unit + u));
        // 24 bits are exact in any real, and comparing reals gives a mask of the right width.
        share =
            __builtin_convertvector(Vec<Real, int32_t>(draws), V) < Real(threshold) ? splat<Real>(1) : V{};
      }
      V state = load<Real>(z.state.at(row), u, count);
      if constexpr (Backward) {
        V d_old;
        zoneout_backward(share, state, d_old, state);
        store<Real>(z.fresh.at(row), u, d_old, count);
      } else {
        state = zoneout(share, state, load<Real>(z.fresh.at(row), u, count));
      }
      store<Real>(z.state.at(row), u, state, count);
    });
  }
}

}  // namespace
}  // namespace fused_rnn::cpu
