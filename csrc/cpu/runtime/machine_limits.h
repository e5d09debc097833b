// This machine's measured limits, in the current instruction set.
#pragma once

#include "core/problem.h"

namespace fused_rnn::cpu {

// Floating-point operations per second, on registers alone.
double peak_flops(DType dtype, int threads);
// Bytes per second, re-reading a buffer that is split between the threads.
double read_bandwidth(int64_t bytes, int threads);

}  // namespace fused_rnn::cpu
