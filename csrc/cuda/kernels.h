// Every kernel, as the host sees it.
#pragma once

#include "cuda/device.h"
#include "cuda/params.h"

namespace fused_rnn::cuda {

// Stepwise kernels take a grid of (B, D, blocks per row). Layer norm sums through this much shared memory.
constexpr int kMaxRowThreads = 512;
constexpr int kRowSharedBytes = 4 * (kMaxRowThreads / kWarpSize) * sizeof(double);

struct ForwardKernels {
  Kernel<ForwardParams> cell, link, projection;  // `link` is a second stage that follows a product
};
struct BackwardKernels {
  Kernel<BackwardParams> projection, link, cell, initial_state;
};
ForwardKernels stepwise_forward_kernels(const Spec& spec);
BackwardKernels stepwise_backward_kernels(const Spec& spec);

// The tile kernel runs the cells that need one exchange per step and no weights but W_hh and the biases.
constexpr bool is_tileable(const CellTraits& traits) {
  return traits.link == Link::none && !traits.has_peephole;
}

struct TileKernels {
  Kernel<ForwardParams> forward;
  Kernel<BackwardParams> backward;
};
// One instance serves every option, and one each persistent schedule of a plain layer. They have a file
// each, to be compiled side by side.
TileKernels tiled_kernels(const Spec& spec);
TileKernels persistent_kernels(const Spec& spec);
TileKernels plain_block_kernels(const Spec& spec);
TileKernels plain_cluster_kernels(const Spec& spec);
TileKernels plain_grid_kernels(const Spec& spec);

constexpr int kUtilityThreads = 256;

inline Launch utility_launch(int64_t threads, int64_t blocks_y = 1) {
  return {ceil_div(threads, kUtilityThreads), blocks_y, kUtilityThreads};
}

// Converts `width` columns and zeroes the rest of `padded_width`. An absent source gives zeros.
struct Copy {
  View from, to;
  int64_t rows = 0;
  int width = 0, padded_width = 0;
  const void* mask = nullptr;  // (rows, width) reals to multiply by
  // With `times`, the source is a sequence, zero past a length, and `to` has a row per token.
  int64_t first_time = 0, times = 0, first_token = 0;
  bool to_tf32 = false;
};
constexpr int kCopyColumns = 4 * kWarpSize;  // for one warp
struct CopyParams {
  static constexpr int kCapacity = 8;
  Timeline timeline;
  Copy jobs[kCapacity];  // one for each block_y
};
Kernel<CopyParams> copy_kernel(DType real);

// Sums each of `parts` runs of rows into a row of `to`.
struct ColumnSum {
  View from;
  void* to[2] = {};  // (parts, width) reals; either may be null
  int64_t rows = 0;
  int width = 0, parts = 1;
  bool accumulate = false;
};
struct ColumnSumParams {
  static constexpr int kCapacity = 2 * kWeightCount;
  ColumnSum jobs[kCapacity];  // one for each block_y
};
Kernel<ColumnSumParams> column_sum_kernel(DType real);

// Puts W_hh in the order that the tile kernel's lanes read it. A thread makes one piece.
struct PackParams {
  View weights[2];  // one for each block_y
  Piece* packed = nullptr;
  int64_t pieces = 0;  // for one direction
  int hidden = 0, panels = 0;
  Pass pass = Pass::forward;
  Tiling tiling;
};
Kernel<PackParams> pack_kernel(DType dtype);

// Fills rows of operands with kEmpty, and their padding with zeros. A thread makes one piece.
struct MailboxParams {
  Piece* mailboxes = nullptr;
  int pieces = 0, panels = 0;
  Tiling tiling;
};
Kernel<MailboxParams> mailbox_kernel();

// Host values travel as a kernel's arguments, which needs no pinned memory and is safe in a graph.
struct UploadParams {
  static constexpr int kCapacity = 504;
  int64_t* to = nullptr;
  int count = 0;
  int64_t values[kCapacity];
};
Kernel<UploadParams> upload_kernel();

// Fails a device-side assertion on a length outside 0 to T.
Kernel<Sequence> length_check_kernel();

}  // namespace fused_rnn::cuda
