// Ranks the rows by length, longest first, so that the rows alive at any step are the first few. Dense input,
// lengths and packed input then run the same loops, at a cost that follows the real tokens. So does a mask:
// the loops' time then counts a row's live steps, and its masked ones come after those.
#pragma once

#include "core/problem.h"
#include "cpu/runtime/arena.h"

namespace fused_rnn::cpu {

class TokenOrder {
 public:
  // Throws if a length lies outside 0 to T.
  TokenOrder(const Sequence& sequence, Arena& arena);

  bool ragged() const { return before_ != nullptr; }
  bool reordered() const { return rows_ != nullptr; }
  int64_t row_of(int64_t rank) const { return rows_ ? rows_[rank] : rank; }
  // Under a mask, (B): where the loops' time t lies for each row in the caller's tensors. Else null.
  const int64_t* true_times(int64_t t) const { return times_ ? times_ + t * batch_ : nullptr; }
  int64_t true_time(int64_t t, int64_t row) const { return times_ ? true_times(t)[row] : t; }
  int64_t tokens_before(int64_t t) const { return before_ ? before_[t] : t * batch_; }
  int64_t alive_at(int64_t t) const { return before_ ? before_[t + 1] - before_[t] : batch_; }

  // The first rank of team `team` of `teams` <= B, when each gets at least a row and about the same work.
  int64_t first_rank_of(int team, int teams) const;

 private:
  // Fills times_, and returns each row's count of live steps.
  const int64_t* compact(const uint8_t* mask, Arena& arena);

  int64_t steps_, batch_;
  int64_t* times_ = nullptr;   // (T, B)
  int64_t* before_ = nullptr;  // (T + 1)
  int64_t* rows_ = nullptr;    // (B)
};

}  // namespace fused_rnn::cpu
