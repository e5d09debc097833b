#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels persistent_kernels(const Spec& spec) {
  return tile_kernels<only(Schedule::block) | only(Schedule::cluster) | only(Schedule::grid), false>(spec);
}

}  // namespace fused_rnn::cuda
