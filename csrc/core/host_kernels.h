// The CPU backend on one thread, as fused_rnn._C lends it to the CUDA extension for its proofs.
#pragma once

#include "core/problem.h"

namespace fused_rnn {

struct HostKernels {
  void (*forward)(const Layer&);
  void (*backward)(const Layer&, const LayerGradients&);
};

}  // namespace fused_rnn
