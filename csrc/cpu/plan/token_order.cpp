#include "cpu/plan/token_order.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

namespace fused_rnn::cpu {

TokenOrder::TokenOrder(const Sequence& sequence, Arena& arena)
    : steps_(sequence.steps), batch_(sequence.batch) {
  const int64_t steps = sequence.steps;
  const int64_t* lengths = sequence.mask ? compact(sequence.mask, arena) : sequence.lengths;
  int64_t tokens = sequence.tokens;
  if (lengths) {
    for (int64_t row = 0; row < batch_; ++row) {
      if (lengths[row] >= 0 && lengths[row] <= steps) continue;
      throw std::runtime_error("fused_rnn: lengths must lie between 0 and the " + std::to_string(steps) +
                               " steps of the input, but lengths[" + std::to_string(row) + "] is " +
                               std::to_string(lengths[row]));
    }
    tokens = std::accumulate(lengths, lengths + batch_, int64_t(0));
  }
  if (tokens == steps * batch_) {
    times_ = nullptr;
    return;
  }

  if (lengths && !std::is_sorted(lengths, lengths + batch_, std::greater<>())) {
    rows_ = arena.allocate<int64_t>(batch_);
    std::iota(rows_, rows_ + batch_, 0);
    std::stable_sort(rows_, rows_ + batch_, [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
  }
  before_ = arena.allocate<int64_t>(steps + 1);
  before_[0] = 0;
  for (int64_t t = 0, alive = batch_; t < steps; ++t) {
    while (lengths && alive > 0 && lengths[row_of(alive - 1)] <= t) --alive;
    before_[t + 1] = before_[t] + (lengths ? alive : sequence.batch_sizes[t]);
  }
}

const int64_t* TokenOrder::compact(const uint8_t* mask, Arena& arena) {
  times_ = arena.allocate<int64_t>(steps_ * batch_);
  int64_t* lengths = arena.allocate<int64_t>(batch_);
  std::fill_n(lengths, batch_, 0);
  // Each mark is read once, so that another thread's edit cannot make the times anything but a permutation.
  for (int64_t t = 0; t < steps_; ++t) {
    for (int64_t row = 0; row < batch_; ++row) {
      const bool is_live = mask[t * batch_ + row];
      const int64_t earlier = lengths[row], masked_earlier = t - earlier;
      times_[(is_live ? earlier : steps_ - 1 - masked_earlier) * batch_ + row] = t;
      lengths[row] = earlier + is_live;
    }
  }
  return lengths;
}

int64_t TokenOrder::first_rank_of(int team, int teams) const {
  if (!ragged() || team == teams) return ceil_div(batch_ * team, teams);
  constexpr int64_t kStepCost = 3;  // in tokens: a step reads the weights however few rows it has
  int64_t rank = 0, length = steps_, tokens_left = before_[steps_];
  const auto length_of_rank = [&] {
    while (length > 0 && alive_at(length - 1) <= rank) --length;
    return length;
  };
  for (int later = teams - 1; later >= teams - team; --later) {
    // A team takes rows for as long as that brings it closer to the mean of the later teams.
    int64_t work = kStepCost * length_of_rank();
    do {
      work += length, tokens_left -= length, ++rank;
    } while (length_of_rank(),
             rank < batch_ - later && work + length <= tokens_left / later + kStepCost * length);
  }
  return rank;
}

}  // namespace fused_rnn::cpu
