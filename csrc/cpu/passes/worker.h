// One thread's part of a layer, and how it addresses the caller's tensors. Both passes build on it.
#pragma once

#include <algorithm>

#include "cells/record.h"
#include "cells/weights.h"
#include "core/sequence.h"
#include "cpu/plan/plan.h"
#include "cpu/plan/token_order.h"
#include "cpu/products/matrix.h"
#include "cpu/runtime/team.h"

namespace fused_rnn::cpu {

// What all threads of a pass have in common.
struct Job {
  Job(const Layer& layer, const TokenOrder& order, const Plan& plan);

  const Layer& layer;
  const TokenOrder& order;
  const Plan plan;
  const Kernels kernels;
  const StageKernels stages;
  const CellTraits traits;
  const RecordLayout record;  // in reals
};

// Under a mask, a block's rows lie at different times in the caller's tensors.
struct Scatter {
  const TokenOrder* order;
  int64_t rows;
  int64_t* offsets;  // (rows) bytes

  // `first` has an index. The result is valid until the next call.
  Rows at(const Rows& first, int64_t step_stride, int64_t t) const;
};

// Rows of a tensor with a time axis.
struct Timeline {
  Rows first;
  int64_t stride = 0;  // bytes to a step, or in packed input to a token
  const TokenOrder* packing = nullptr;
  const Scatter* scatter = nullptr;

  explicit operator bool() const { return bool(first); }
  Rows at(int64_t t) const {
    if (scatter && first) return scatter->at(first, stride, t);
    return {first.block.moved((packing ? packing->tokens_before(t) : t) * stride), first.index,
            first.unit_stride};
  }
};

// Threads are numbered by direction team, then row team, then slice.
struct Seat {
  int direction_team, row_team, slice;

  Seat(const Plan& plan, int thread)
      : direction_team(thread / (plan.row_teams * plan.unit_slices)),
        row_team(thread / plan.unit_slices % plan.row_teams),
        slice(thread % plan.unit_slices) {}
};

class alignas(128) Worker {  // on cache lines of its own, since its thread keeps writing to it
 protected:
  // `leader` is slice 0 of the same team, whose buffers the team workers, or null for slice 0 itself.
  // Constructors allocate, on the calling thread. Nothing that runs in parallel can fail.
  Worker(const Job& job, Arena& arena, int thread, const Worker* leader);

  // Calls visit() for each block of rows of the current direction.
  template <class Visitor>
  void for_blocks(Visitor visit) {
    for (int64_t first = 0; first < team_rows_; first += job_.plan.block_rows) {
      enter_block(first);
      visit();
    }
  }
  void enter_direction(int index);
  void enter_block(int64_t first);

  int64_t time(int64_t step) const { return time_of(sequence_, reverse_, step); }
  // The block's rows that are alive at time t: always its first ones.
  int64_t alive(int64_t t) const {
    if (!job_.order.ragged()) return rows_;
    return std::clamp<int64_t>(job_.order.alive_at(t) - first_rank_, 0, rows_);
  }
  int64_t tokens_in(int64_t begin, int64_t end) const;
  int64_t batch_row(int64_t row) const { return job_.order.row_of(first_rank_ + row); }

  // The block's rows in a tensor, from `unit` on.
  Rows rows_of(const View& view, int64_t unit) const {
    if (!view) return {};
    const int64_t size = size_of(view.dtype);
    const Block all{static_cast<char*>(view.data) + unit * view.unit_stride * size, view.row_stride * size, 0,
                    view.dtype};
    return index_ ? Rows(all, index_, view.unit_stride) : Rows(by_rank(all), nullptr, view.unit_stride);
  }
  Timeline timeline_of(const View& view, int64_t unit) const {
    const int64_t size = size_of(view.dtype);
    if (sequence_.batch_sizes) return {rows_of(view, unit), view.row_stride * size, &job_.order};
    return {rows_of(view, unit), view.step_stride * size, nullptr, scatter_};
  }
  // The block's input at time t, valid until the next call.
  Rows input_at(int64_t t) { return window_ ? transposed_input_at(t) : input_.at(t); }
  Block by_rank(const Block& all) const { return all.from_row(first_rank_); }
  Block records_from(void* data, int64_t token) const {
    const int64_t size = size_of(real_);
    return Block{static_cast<char*>(data), job_.record.size * size, spec_.hidden_size * size, real_}.from_row(
        token);
  }
  Block saved_records(int64_t t) const {
    return by_rank(records_from(direction_->saved, job_.order.tokens_before(t)));
  }
  // This slice of a field with H units to a gate.
  Block field(const Block& records, int64_t offset) const { return records.from_unit(offset + units_.begin); }

  // A vector with its elements in gates.
  Block vector(int which) const;
  // A matrix as it lies, from (row, column) on. Both directions' lie alike.
  Block weight_from(Weight which, int64_t row, int64_t column) const;
  bool is_transposed(Weight which) const { return layer_.directions[0].weights[which].unit_stride != 1; }
  // The right operand of a weight's products in one of the passes, for `most_rows` rows at a time.
  enum class Pass { forward, backward };
  Matrix weight_matrix(Arena& arena, Weight which, Pass pass, Matrix::Shape shape, int64_t most_rows) const;
  const Treatment& treatment_of(Weight which) const {
    return which == kWeightIh ? job_.plan.input : job_.plan.recurrent;
  }

  void copy(const Rows& to, const Rows& from, int64_t rows, int64_t units) const {
    if (to) lanes_.copy(to, from, rows, units);
  }
  void add(const Rows& to, const Rows& from, int64_t rows, int64_t units) const {
    lanes_.combine(to, from, {}, true, rows, units);
  }
  void copy_masked(const Rows& to, const Rows& from, const Rows& mask, int64_t rows, int64_t units) const {
    mask ? lanes_.combine(to, from, mask, false, rows, units) : lanes_.copy(to, from, rows, units);
  }
  // Writes the rows that are alive, and zeroes the others where the tensor has them.
  void write_step(const Rows& to, const Block& from, int64_t rows, int64_t units) const {
    lanes_.copy(to, from, rows, units);
    if (rows < rows_ && sequence_.has_padding()) lanes_.copy(to.from_row(rows), {}, rows_ - rows, units);
  }
  // Calls visit(state, this slice of its units) for each of the cell's states.
  template <class Visitor>
  void for_states(Visitor visit) const {
    visit(kH, outputs_);
    for (int state = kH + 1; state < traits_.states; ++state) visit(state, units_);
  }
  // Zeroes the states, or their adjoints, of the rows that `reset` cuts on the way into time t.
  void apply_resets(int64_t t, int64_t rows, const Block* states) const;
  // The same on the way out of the last step. In reverse, masked steps may follow a reset there.
  void apply_last_resets(const Block* states) const {
    if (scatter_ && reverse_ && sequence_.reset) apply_resets(-1, alive(0), states);
  }
  Zoneout zoneout_of(int64_t t, int64_t rows, int state, const Block& carried, const Block& fresh) const;
  // Norm number `index` (a, e, link) with its gain, and its place in `records` if those are present.
  enum NormIndex { kNormA, kNormE, kNormLink };
  Norm norm_of(NormIndex index, int64_t rows, const Block& x, const Block& records) const;

  bool looks_ahead(int64_t rows) const { return job_.plan.prefetch && 2 * rows > products_.tile_rows; }
  // Only adjacent rows are fetched: what lies between others may be another thread's.
  static void look_at(Lookahead& lookahead, const Rows& rows, int64_t count, int64_t units) {
    const int64_t bytes = units * size_of(rows.block.dtype);
    if (!rows || rows.index || rows.block.row_stride != bytes) return;
    lookahead.spans[lookahead.count++] = {rows.block.data, count * bytes};
  }
  void look_at_records(Lookahead& lookahead, int64_t t) const {
    if (layer_.saving == Saving::records && slices_ == 1)
      look_at(lookahead, saved_records(t), alive(t), job_.record.size);
  }

  Block real_rows(Arena& arena, int64_t gates, int64_t units) const {
    return arena.rows(job_.plan.block_rows, gates, units, real_);
  }
  // The most tokens that a block has in this many steps.
  int64_t capacity(int64_t steps) const { return std::min(steps, sequence_.steps) * job_.plan.block_rows; }

  // The tokens that may be joined into one chunk, where `steps` steps would make a full one.
  int64_t room(int64_t steps) const { return steps * (job_.order.ragged() ? job_.plan.block_rows : rows_); }

  const Job& job_;
  const Layer& layer_;
  const Spec& spec_;
  const Sequence& sequence_;
  const CellTraits& traits_;
  const LaneKernels& lanes_;
  const MatrixKernels& products_;
  const DType real_, operand_;
  const Seat seat_;
  const int slices_;
  const Barrier barrier_;
  const Range units_, outputs_;  // this slice of H and of P

  const Direction* direction_ = nullptr;
  bool reverse_ = false;
  Block vectors_[kWeightCount];       // this slice of the biases, peepholes and gains, as adjacent reals
  int64_t first_row_ = 0, rows_ = 0;  // the block, among the team's rows
  Timeline input_;

 private:
  Rows transposed_input_at(int64_t t);

  // Where the input's steps are adjacent, as after a convolution: a few of them, with the units adjacent.
  Block window_;  // (block rows * kWindowSteps, I)
  int64_t window_begin_ = -1;
  Block vector_copies_[kWeightCount];
  Block rounded_vector_;  // on the way there, where the weights are wider than the layer
  Block moments_;         // shared: (3 norms * block rows, slices, kMomentCount)
  int64_t team_first_rank_, team_rows_, first_rank_ = 0;
  int64_t* index_ = nullptr;
  Scatter* scatter_ = nullptr;
  uint32_t* zoneout_keys_ = nullptr;
};

}  // namespace fused_rnn::cpu
