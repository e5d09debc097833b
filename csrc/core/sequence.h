// What wraps every cell's step: direction, padding, resets and zoneout.
#pragma once

#include "core/problem.h"

namespace fused_rnn {

// The time that a direction's `step`-th step works on.
FUSED_INLINE int64_t time_of(const Sequence& sequence, bool reverse, int64_t step) {
  return reverse ? sequence.steps - 1 - step : step;
}

// Whether a row of padded input takes a step at time t < T.
FUSED_INLINE bool is_live(const Sequence& sequence, int64_t t, int64_t row) {
  if (sequence.mask) return sequence.mask[t * sequence.batch + row];
  return !sequence.lengths || t < sequence.lengths[row];
}

// Whether the state is zeroed on its way into time t, and its adjoint on the way back. reset[t] cuts between
// t-1 and t if step t is live, so the reverse direction meets it when it enters t-1, live or not.
FUSED_INLINE bool resets_before(const Sequence& sequence, bool reverse, int64_t t, int64_t row) {
  const int64_t cut = reverse ? t + 1 : t;
  return sequence.reset && cut < sequence.steps && sequence.reset[cut * sequence.batch + row] &&
         is_live(sequence, cut, row);
}

// A bijection of 32-bit words (the "lowbias32" constants found by Chris Wellons). U is uint32_t or a
// vector of them.
template <class U>
FUSED_INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Zoneout's draws are a pure function of (seed, t, row, state, unit), so no mask is ever stored.
FUSED_INLINE uint32_t zoneout_key(int64_t seed, int64_t t, int64_t row, int state) {
  const uint32_t step_key = scramble(uint32_t(seed) + uint32_t(t)) ^ uint32_t(seed >> 32);
  return scramble(step_key + uint32_t(2 * row + state));
}

// 24 random bits. The unit keeps its old value where they are below zoneout_threshold.
template <class U>
FUSED_INLINE U zoneout_draw(uint32_t key, U unit) {
  return scramble(unit * 0x9e3779b9u + key) >> 8;
}
FUSED_INLINE uint32_t zoneout_threshold(double rate) { return uint32_t(rate * (1 << 24)); }

// `share` is the old value's part: 0 or 1 as drawn in training, the rate in evaluation.
template <class V>
FUSED_INLINE V zoneout(V share, V old_value, V new_value) {
  return share == 0 ? new_value : share == 1 ? old_value : share * old_value + (1 - share) * new_value;
}
template <class V>
FUSED_INLINE void zoneout_backward(V share, V d_result, V& d_old, V& d_new) {
  d_old = zoneout(share, d_result, V{});
  d_new = zoneout(share, V{}, d_result);
}

}  // namespace fused_rnn
