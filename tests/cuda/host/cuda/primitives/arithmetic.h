// The host twin of csrc/cuda/primitives/arithmetic.h.
#pragma once

#include <math.h>

#include "cuda/primitives/thread.h"
#include "formats.h"

namespace fused_rnn::cuda {

using host::bits_of_float, host::float_of_bits, host::float_of_half;
using host::round_to_bfloat16, host::round_to_half, host::round_to_tf32;

inline float reciprocal(float x) { return 1 / x; }
inline float two_to_the(float x) { return exp2f(x); }

template <DType Type>
void mma(float (&sums)[4], const Piece& a, uint32_t b0, uint32_t b1) {
  host::Fragments own{Type, {a.word[0], a.word[1], a.word[2], a.word[3]}, {b0, b1}, sums};
  host::with_warp(&own, host::multiply_fragments);
}

}  // namespace fused_rnn::cuda
