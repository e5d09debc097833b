#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels plain_block_kernels(const Spec& spec) { return tile_kernels<only(Schedule::block), true>(spec); }

}  // namespace fused_rnn::cuda
