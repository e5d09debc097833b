#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels persistent_kernels(const Spec& spec) { return tile_kernels<true>(spec); }

}  // namespace fused_rnn::cuda
