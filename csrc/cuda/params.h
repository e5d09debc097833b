// The step kernels' arguments. Buffers are in the layer's dtype unless they say reals.
#pragma once

#include <stddef.h>

#include "cells/record.h"
#include "cells/weights.h"
#include "cuda/tiling.h"

namespace fused_rnn::cuda {

constexpr int64_t kAlignment = kCudaAlignment;

struct Timeline {
  Sequence sequence;                      // without batch_sizes, which live on the host
  const int64_t* first_tokens = nullptr;  // (T + 1) running totals of batch_sizes; null unless packed
  bool is_cut = false;                    // by lengths, a mask or resets
};

// A buffer with a row for each token of a chunk. Counting from the chunk's start keeps the kernels'
// arithmetic in 32 bits.
struct TokenRows {
  char* data = nullptr;
  int row_bytes = 0;  // 0 if there is no buffer

  FUSED_INLINE explicit operator bool() const { return row_bytes != 0; }
  template <class T>
  FUSED_INLINE T* at(int token) const {
    return reinterpret_cast<T*>(data + int64_t(token) * row_bytes);
  }
};

// What both passes know of one direction.
struct Track {
  int64_t first_token = 0;  // of the chunk
  int tokens = 0;
  const void* weights[kWeightCount] = {};  // the kernels read only the vectors
  const void* dropout_mask = nullptr;
  const int64_t* zoneout_seed = nullptr;
  TokenRows records;
  void *h = nullptr, *c = nullptr;  // (B, P), (B, H) reals: the carried state, or its adjoint
  void* next_operand = nullptr;     // (B, operand_stride): what the next recurrent product multiplies

  // Stepwise.
  const void* product = nullptr;  // (B, product_stride) reals
  void* inner_operand = nullptr;  // (B, inner_stride), for a link's or the projection's product
  void* inner_product = nullptr;  // (B, inner_stride) reals
  void* scratch = nullptr;        // (B, scratch_stride) reals, between the phases of one step

  // The tile kernel.
  const void* operand = nullptr;  // (B, operand_stride), for a launch's first step
  const Piece* packed_weights = nullptr;
  Piece* mailboxes = nullptr;  // grid: (steps - 1, B, operand_stride)
};

struct ForwardTrack : Track {
  TokenRows a;       // (G*H) W_ih x
  TokenRows output;  // (P)
  View h_n, c_n, h_states, c_states;
};

struct BackwardTrack : Track {
  TokenRows d_a, d_e;        // (G*H) adjoints of W_ih x and W_hh h; the same rows where those are equal
  TokenRows d_projected;     // (P)
  void* d_link = nullptr;    // (B, inner_stride) reals
  void* row_sums = nullptr;  // (B, row_sums_stride) reals: vector gradients, not yet summed over rows
  View d_output;             // always there
  View d_h_states, d_c_states, d_h0, d_c0;
};

struct StepParams {
  Timeline timeline;
  RecordLayout record;
  // The first step to run. Backward counts down, and step -1 gives the initial state's adjoint.
  int step = 0;
  int steps = 1;
  int first_direction = 0;
  int hidden = 0, outputs = 0;
  int operand_stride = 0, panel_stride = 0;  // backward and stepwise, each gate has a panel
  int product_stride = 0, inner_stride = 0, scratch_stride = 0;
  bool projection = false;
  bool has_zoneout = false;
  bool has_extras = false;     // zoneout or per-step states, behind one branch
  bool has_successor = false;  // tiled: the next launch is another step, and may start early
  uint32_t zoneout_threshold = 0;
  Tiling tiling;
  unsigned patience_seconds = 20;  // far longer than any step, even under a sanitizer
  int* stalled = nullptr;          // see Patience
  double zoneout = 0;  // last, to leave no tail padding: compilers differ on whether a derived struct uses it
};

static_assert(offsetof(StepParams, zoneout) + sizeof(double) == sizeof(StepParams));
static_assert(offsetof(Track, mailboxes) + sizeof(void*) == sizeof(Track));

struct ForwardParams : StepParams {
  bool zero_product = false;  // stepwise: the state is known to be zero, so no product was made
  ForwardTrack tracks[2];
};

struct BackwardParams : StepParams {
  int row_sums_at[kWeightCount] = {};  // negative for a weight that has none
  int row_sums_stride = 0;
  BackwardTrack tracks[2];
};

}  // namespace fused_rnn::cuda
