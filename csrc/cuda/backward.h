// The backward pass over one layer.
#pragma once

#include "cuda/plan.h"

namespace fused_rnn::cuda {

void run_backward(Device& device, const Layer& layer, const LayerGradients& gradients, const Plans& plans);

}  // namespace fused_rnn::cuda
