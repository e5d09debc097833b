// Which kernels this processor can run.
#pragma once

#include <span>

#include "cpu/kernels.h"

namespace fused_rnn::cpu {

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(DType);
};

// Best first. Never empty.
std::span<const InstructionSet> instruction_sets();

}  // namespace fused_rnn::cpu
