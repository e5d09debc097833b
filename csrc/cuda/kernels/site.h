// One batch row at one step: where its data lies, and what the sequence does to it there.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/numbers.h"
#include "cuda/params.h"

namespace fused_rnn::cuda {

// What all rows of one time have in common.
struct Moment {
  int t = 0;
  int rows = 0;            // none outside the sequence
  int first_token = 0;     // in the chunk
  int64_t first_line = 0;  // in a View
};

// Without packing, and as if the sequence had no ends.
FUSED_DEVICE Moment plain_moment_at(const Timeline& timeline, int t, int64_t chunk_first_token) {
  const int batch = int(timeline.sequence.batch);
  return {t, batch, int(int64_t(t) * batch - chunk_first_token)};
}

FUSED_DEVICE Moment moment_at(const Timeline& timeline, int t, int64_t chunk_first_token) {
  if (unsigned(t) >= unsigned(timeline.sequence.steps)) return {t};
  if (!timeline.first_tokens) return plain_moment_at(timeline, t, chunk_first_token);
  const int64_t first = timeline.first_tokens[t];
  return {t, int(timeline.first_tokens[t + 1] - first), int(first - chunk_first_token), first};
}

template <class Params>
FUSED_DEVICE Moment moment_of_step(const Params& p, int direction, int step) {
  const int t = int(time_of(p.timeline.sequence, direction == 1, step));
  return moment_at(p.timeline, t, p.tracks[direction].first_token);
}

// What the sequence does to a row at one time.
enum class Fate : int {
  skipped,  // the state passes through
  run,
  reset_and_run,      // the state is zeroed on the way in
  reset_and_skipped,  // in reverse, under a mask
};

struct Site {
  int t = 0, row = 0, token = 0;
  int64_t line = 0;
  bool exists = false;  // it has a token, which may be padding
  bool active = false, reset = false;

  Site() = default;
  FUSED_DEVICE Site(const Moment& moment, int batch_row, Fate fate)
      : t(moment.t),
        row(batch_row),
        token(moment.first_token + row),
        line(moment.first_line + row),
        exists(row < moment.rows),
        active(fate == Fate::run || fate == Fate::reset_and_run),
        reset(fate >= Fate::reset_and_run) {}

  FUSED_DEVICE int64_t index_in(const View& sequence, int unit) const {
    return uint32_t(t) * sequence.step_stride + line * sequence.row_stride + unit * sequence.unit_stride;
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

FUSED_DEVICE Fate fate_of(const Timeline& timeline, bool reverse, const Moment& moment, int row) {
  if (row >= moment.rows) return Fate::skipped;
  if (!timeline.is_cut) return Fate::run;
  const bool is_reset = resets_before(timeline.sequence, reverse, moment.t, row);
  if (!is_live(timeline.sequence, moment.t, row)) return is_reset ? Fate::reset_and_skipped : Fate::skipped;
  return is_reset ? Fate::reset_and_run : Fate::run;
}

FUSED_DEVICE Site site_at(const Timeline& timeline, bool reverse, const Moment& moment, int row) {
  return {moment, row, fate_of(timeline, reverse, moment, row)};
}

// One unit's place in every token's row. Where a field has several values per unit, they lie H apart.
template <class T>
struct Column {
  TokenRows rows;

  FUSED_DEVICE Column(const TokenRows& buffer, int unit, int64_t field = 0)
      : rows{buffer.data + (uint32_t(field) + unit * uint32_t(sizeof(T))), buffer.row_bytes} {}
  // Unpinned, the stride would be widened outside a loop, and the product take 64 bits.
  FUSED_DEVICE T* at(const Site& site) const {
    return TokenRows{rows.data, pinned(rows.row_bytes)}.at<T>(site.token);
  }
};

// For columns that a loop over steps uses, which then finds a token with one instruction.
template <class... T>
FUSED_DEVICE void pin(Column<T>&... columns) {
  ((columns.rows.data = pinned_global(columns.rows.data)), ...);
}

template <class T>
struct RecordColumns {
  Column<T> h, kept;
  Column<RealOf<T>> c;

  FUSED_DEVICE RecordColumns(const StepParams& p, const Track& track, int unit)
      : h(track.records, unit, p.record.states[kH]),
        kept(track.records, unit, p.record.kept),
        c(track.records, unit, p.record.states[kC]) {}
};

// What the two passes share at a site. T is the layer's storage type. With Plain, the layer has no extras,
// recurrent dropout, lengths, resets or packing, and their code is left out.
template <class T, class Params, class TrackType, bool Plain>
struct Step {
  using Real = RealOf<T>;
  const Params& p;
  const TrackType& track;
  const Site site;
  char* const record_start = track.records.template at<char>(site.token);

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
    return reinterpret_cast<Field*>(record_start + uint32_t(field));
  }

  FUSED_DEVICE bool has_extras() const { return !Plain && p.has_extras; }
  FUSED_DEVICE Real if_active(Real value) const { return site.active ? value : Real(0); }

  FUSED_DEVICE T as_operand(T value) const {
    if constexpr (std::is_same_v<T, float>) {
      if (p.tiling.tensor_cores) return round_to_tf32(value);
    }
    return value;
  }

  // Zero for a bias that the layer lacks.
  FUSED_DEVICE T stored_weight(Weight which, int index) const {
    return track.weights[which] ? static_cast<const T*>(track.weights[which])[index] : T{};
  }
  FUSED_DEVICE Real weight(Weight which, int index) const { return widen(stored_weight(which, index)); }

  // Recurrent dropout, which is its own adjoint.
  FUSED_DEVICE Real dropped(Real value, int unit) const {
    if (Plain || !track.dropout_mask) return value;
    return value * site.row_of<const Real>(track.dropout_mask, p.outputs)[unit];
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
