// One batch row at one step: where its data lies, and what the sequence does to it there.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/numbers.h"
#include "cuda/params.h"

namespace fused_rnn::cuda {

struct Site {
  int64_t t = 0, token = 0;
  int row = 0;
  bool packed = false;
  bool exists = false;  // it has a token, which may be padding
  bool active = false;  // the step runs; otherwise the state passes through
  bool reset = false;   // it is active, and the state is zeroed on the way in

  FUSED_DEVICE int64_t index_in(const View& sequence, int unit) const {
    return t * sequence.step_stride + (packed ? token : row) * sequence.row_stride +
           unit * sequence.unit_stride;
  }
  template <class T>
  FUSED_DEVICE T* in(const View& sequence, int unit) const {
    return static_cast<T*>(sequence.data) + index_in(sequence, unit);
  }
  // This row of a (B, stride) buffer.
  template <class T, class Void>
  FUSED_DEVICE T* row_of(Void* buffer, int stride) const {
    return static_cast<T*>(buffer) + int64_t(row) * stride;
  }
};

// Nothing exists at a time outside the sequence.
FUSED_DEVICE Site site_at(const Timeline& timeline, bool reverse, int64_t t, int row) {
  const Sequence& sequence = timeline.sequence;
  Site site{
      .t = t, .token = t * sequence.batch + row, .row = row, .packed = timeline.first_tokens != nullptr};
  if (t < 0 || t >= sequence.steps) return site;
  if (site.packed) {
    site.token = timeline.first_tokens[t] + row;
    site.active = site.exists = site.token < timeline.first_tokens[t + 1];
    return site;
  }
  // A length out of range is reported elsewhere; here it only has to stay in bounds.
  const int64_t length = sequence.lengths ? smaller(sequence.lengths[row], sequence.steps) : sequence.steps;
  site.exists = true;
  site.active = t < length;
  site.reset = site.active && resets_before(sequence, reverse, t, row, length);
  return site;
}

FUSED_DEVICE Site site_of_step(const Timeline& timeline, int direction, int64_t step, int row) {
  return site_at(timeline, direction == 1, time_of(timeline.sequence, direction == 1, step), row);
}

// What the two passes share at a site. T is the layer's storage type.
template <class T, class Params, class TrackType>
struct Step {
  using Real = RealOf<T>;
  const Params& p;
  const TrackType& track;
  Site site;

  FUSED_DEVICE Real* carried_h() const { return site.row_of<Real>(track.h, p.outputs); }
  FUSED_DEVICE Real* carried_c() const { return site.row_of<Real>(track.c, p.hidden); }
  FUSED_DEVICE Real* scratch() const { return site.row_of<Real>(track.scratch, p.scratch_stride); }
  FUSED_DEVICE const Real* product() const {
    return site.row_of<const Real>(track.product, p.product_stride);
  }
  FUSED_DEVICE Real* inner_product() const { return site.row_of<Real>(track.inner_product, p.inner_stride); }
  FUSED_DEVICE T* inner_operand() const { return site.row_of<T>(track.inner_operand, p.inner_stride); }
  FUSED_DEVICE T* next_operand() const { return site.row_of<T>(track.next_operand, p.operand_stride); }

  template <class Field = T>
  FUSED_DEVICE Field* record(int64_t field) const {
    return track.records.template at<Field>(site.token, field);
  }

  // Zero for a bias that the layer lacks.
  FUSED_DEVICE Real weight(Weight which, int index) const {
    return track.weights[which] ? widen(static_cast<const T*>(track.weights[which])[index]) : Real(0);
  }

  // Recurrent dropout, which is its own adjoint.
  FUSED_DEVICE Real dropped(Real value, int unit) const {
    return track.dropout_mask ? value * site.row_of<const Real>(track.dropout_mask, p.outputs)[unit] : value;
  }

  FUSED_DEVICE Real zoneout_share(bool is_c, int unit) const {
    if (!track.zoneout_seed) return Real(p.zoneout);
    const uint32_t key = zoneout_key(*track.zoneout_seed, site.t, site.row, is_c);
    return zoneout_draw(key, uint32_t(unit)) < p.zoneout_threshold ? 1 : 0;
  }

  template <class Cell>
  FUSED_DEVICE void load_peepholes(Unit<Real>& u, int unit) const {
    if constexpr (Cell::traits.has_peephole) {
      FUSED_UNROLL
      for (int i = 0; i < 3; ++i) u.peephole[i] = weight(kPeephole, i * p.hidden + unit);
    }
  }
};

}  // namespace fused_rnn::cuda
