#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels plain_grid_kernels(const Spec& spec) { return tile_kernels<only(Schedule::grid), true>(spec); }

}  // namespace fused_rnn::cuda
