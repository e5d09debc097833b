// The two ops. Exported programs store these schemas and the flags' values, so neither may change meaning.
//
// One call runs a stack of L layers with D directions and no dropout between them. N = L*D.
//
//   input          (T, B, I) with any strides; (tokens, I) with batch_sizes; (B, I) with kSingleStep
//   weights        for each layer, for each direction, those present in the order of `enum Weight`
//   cell           its number in cells/cells.h
//   h0, c0         (N, B, P), (N, B, H), any floating dtype; (B, H) with kSingleStep; absent means zeros
//   batch_sizes    (T) int64 on the CPU; states are in the packed order of rows
//   lengths        (B) int64; or a mask, (T, B) bool, which is true at each row's live steps
//   reset          (T, B) bool
//   dropout_mask   (N, B, P), already scaled; float64 for float64 input, else float32
//   zoneout_seeds  (N) int64; without them a non-zero `zoneout` applies its expectation
//
// forward returns, contiguous and in the input's dtype:
//   output         (T, B, D*P) or (tokens, D*P); left out with kSingleStep
//   h_n, c_n       shaped like h0 and c0; c_n only where the cell has a c
//   h, c states    (T, N, B, P), (T, N, B, H); with kReturnStates only
//   saved          opaque bytes; with kSave only
//
// Input with one axis fewer is unbatched, and then neither states nor results have a batch axis. With
// kBatchFirst, 3-D input is (B, T, I), and the output is the transpose of a contiguous (T, B, D*P).
//
// backward takes the same arguments, `saved`, and the results' gradients (absent means zeros). `needs` has
// a 0 or 1 for input, h0, c0 and then each weight. It returns the gradients marked 1 in that order, laid
// out as results are. Those of the weights are float32 for 16-bit weights, and with kByRow have a leading
// axis of B.
#pragma once

#include <stdint.h>

namespace fused_rnn::binding {

// Beside the bits of `enum Option`.
enum Flag : int64_t {
  kBidirectional = 2,
  kSave = 32,
  kRecompute = 64,  // with kSave: save checkpoints only
  kReturnStates = 128,
  kAllowTf32 = 256,
  kSingleStep = 512,  // a Cell class's call: one step of one layer in one direction
  kBatchFirst = 1024,
  kCpuTf32 = 2048,  // what the products of a float32 layer may round to on the CPU. kAllowTf32 is CUDA's
  kCpuBfloat16 = 4096,
  kByRow = 8192,  // backward, on the CPU: the weights' gradients are not summed over the batch
  kAllFlags = 16383,
};

constexpr const char* kForwardSchema =
    "forward(Tensor input, Tensor[] weights, int cell, int flags, Tensor? h0=None, Tensor? c0=None, "
    "Tensor? batch_sizes=None, Tensor? lengths=None, Tensor? reset=None, Tensor? dropout_mask=None, "
    "Tensor? zoneout_seeds=None, float zoneout=0.) -> Tensor[]";

constexpr const char* kBackwardSchema =
    "backward(Tensor input, Tensor[] weights, int cell, int flags, Tensor? h0, Tensor? c0, "
    "Tensor? batch_sizes, Tensor? lengths, Tensor? reset, Tensor? dropout_mask, Tensor? zoneout_seeds, "
    "float zoneout, Tensor saved, Tensor? d_output, Tensor? d_h_n, Tensor? d_c_n, Tensor? d_h_states, "
    "Tensor? d_c_states, int[] needs) -> Tensor[]";

}  // namespace fused_rnn::binding
