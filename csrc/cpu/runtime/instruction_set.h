// Which kernels this processor can run.
#pragma once

#include <span>

#include "cpu/kernels.h"

namespace fused_rnn::cpu {

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(DType);
  const IntegerKernels* (*integers)(Precision);
};

// Best first. Never empty.
std::span<const InstructionSet> instruction_sets();

}  // namespace fused_rnn::cpu
