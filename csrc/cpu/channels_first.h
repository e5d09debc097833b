// Input that a convolution has left with its steps adjacent, in place of its units.
#pragma once

#include "cpu/arena.h"

namespace fused_rnn::cpu {

// The layer on a transposed copy of such an input, made by up to `threads` threads. The time loops would
// gather it element by element, and do so where this returns the layer itself.
const Layer& with_units_adjacent(const Layer& layer, Arena& arena, int threads, int pool_size);

}  // namespace fused_rnn::cpu
