#include "cuda/kernels/tile.h"

namespace fused_rnn::cuda {

TileKernels plain_cluster_kernels(const Spec& spec) {
  return tile_kernels<only(Schedule::cluster), true>(spec);
}

}  // namespace fused_rnn::cuda
