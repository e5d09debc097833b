#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels tiled_kernels(const Spec& spec) { return tile_kernels<only(Schedule::tiled), false>(spec); }

}  // namespace fused_rnn::cuda
