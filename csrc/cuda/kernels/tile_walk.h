// A thread's way through a launch of the tile kernel: its rows in turn, step after step.
#pragma once

#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {

// Tokens are called into L2 this long before they are loaded.
constexpr int kStepsAhead = 2;

struct RowRange {
  int first, count;
};

// A thread keeps one unit, and the same rows at every step, so their carried state is its own.
struct Seat {
  int direction, member;
  int unit, tile_unit;  // in the layer, and in the member's tile
  RowRange first_range;
  int team_end;
  int tile_row, row_step;  // its rows in each of the team's ranges

  FUSED_DEVICE explicit Seat(const StepParams& p)
      : direction(p.first_direction + block_y()), member(block_x() % p.tiling.members) {
    tile_unit = thread_index() & (p.tiling.units() - 1);
    unit = member * p.tiling.units() + tile_unit;
    const int first = block_x() / p.tiling.members * p.tiling.team_rows;
    team_end = smaller(first + p.tiling.team_rows, int(p.timeline.sequence.batch));
    first_range = {first, pinned(smaller(p.tiling.rows, team_end - first))};
    tile_row = pinned(thread_index() >> p.tiling.unit_bits);
    row_step = pinned(kTileThreads >> p.tiling.unit_bits);
  }
};

template <class Params, bool Plain, bool Persistent>
class Walk {
  static constexpr bool kForward = std::is_same_v<Params, ForwardParams>;

 public:
  // Its rows in the batch: none where first_row >= end_row.
  const int first_row, end_row, row_step;
  const int later_rows = pinned(end_row - first_row - row_step);  // positive if it has several

  FUSED_DEVICE Walk(const Params& params, const Seat& seat)
      : first_row(pinned(seat.first_range.first + seat.tile_row)),
        end_row(pinned(seat.unit < params.hidden && seat.tile_row < params.tiling.rows ? seat.team_end : 0)),
        // Where a team has several ranges, both are powers of two.
        row_step(pinned(smaller(seat.row_step, params.tiling.rows))),
        p(params),
        direction_(seat.direction),
        time_step_(pinned(kForward == (direction_ == 0) ? 1 : -1)),
        tokens_(p.tracks[direction_].tokens),
        first_time_(pinned(time_step_ > 0 ? 0 : int(p.timeline.sequence.steps) - 1)),
        row_(first_row) {
    const int t = int(time_of(p.timeline.sequence, direction_ == 1, p.step));
    if constexpr (Plain) {
      moment_ = plain_moment_at(p.timeline, t, p.tracks[direction_].first_token);
      token_step_ = pinned(time_step_ * moment_.rows);
    } else {
      moment_ = moment_at_time(t);
      before_ = moment_at_time(t - time_step_);
      if (first_row < end_row) load_fates();
    }
  }

  // The next chunk's tokens are in no buffer, and the cell does not come to them in this launch.
  FUSED_DEVICE Site site() const {
    Site site(moment_, row_, fate_);
    site.exists = (Plain || site.exists) && unsigned(site.token) < tokens_;
    if (Plain) site.line = unsigned(row_);
    return site;
  }

  // The same row's token about kStepsAhead steps on.
  FUSED_DEVICE Site ahead() const {
    Site later = site();
    later.token += kStepsAhead * (Plain ? token_step_ : time_step_ * moment_.rows);
    later.exists = unsigned(later.token) < tokens_;
    return later;
  }

  // Whether the row ran, with no reset, at the step that this pass took before.
  FUSED_DEVICE bool ran_before() const {
    return Plain ? moment_.t != first_time_ : fate_before_ == Fate::run;
  }

  FUSED_DEVICE void advance() {
    row_ += row_step;
    if (row_ >= end_row) {
      row_ = first_row;
      if constexpr (Plain) {
        moment_.t += time_step_;
        moment_.first_token += token_step_;
      } else {
        before_ = moment_;
        moment_ = Persistent ? moment_at_time(moment_.t + time_step_) : Moment{};
      }
    }
    if constexpr (!Plain) load_fates();
  }

 private:
  FUSED_DEVICE Moment moment_at_time(int t) const {
    return moment_at(p.timeline, t, p.tracks[direction_].first_token);
  }

  FUSED_DEVICE void load_fates() {
    fate_ = fate_of(p.timeline, direction_ == 1, moment_, row_);
    if constexpr (!kForward) fate_before_ = fate_of(p.timeline, direction_ == 1, before_, row_);
  }

  const Params& p;
  const int direction_, time_step_;
  const unsigned tokens_;  // in the chunk
  const int first_time_;   // of the pass
  int row_, token_step_ = 0;
  Moment moment_, before_;
  Fate fate_ = Fate::run, fate_before_ = Fate::run;
};

}  // namespace fused_rnn::cuda
