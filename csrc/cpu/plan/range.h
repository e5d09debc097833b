// How units are shared out among threads.
#pragma once

#include <algorithm>

#include "core/problem.h"

namespace fused_rnn::cpu {

// The hidden units of one slice are a multiple of this, so slices share no cache line.
constexpr int64_t kSliceUnits = 16;

struct Range {
  int64_t begin, size;
};

// Part `index` of `parts`, cut at multiples of `grain`. It may be empty.
inline Range split(int64_t total, int64_t parts, int64_t index, int64_t grain) {
  if (parts == 1) return {0, total};
  const int64_t grains = ceil_div(total, grain);
  const auto cut = [&](int64_t part) { return std::min(total, ceil_div(grains * part, parts) * grain); };
  return {cut(index), cut(index + 1) - cut(index)};
}

}  // namespace fused_rnn::cpu
