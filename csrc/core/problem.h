// One layer's work as plain data: what a backend is given, already validated.
// T steps, B rows, I inputs, H hidden units, P outputs (H without a projection), G gates.
#pragma once

#include <stdint.h>

#include "core/macros.h"

namespace fused_rnn {

enum class DType : int { float32, float64, bfloat16, float16 };

FUSED_INLINE constexpr int64_t size_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

// The type that sums, carried states and weight gradients are held in.
FUSED_INLINE constexpr DType real_of(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

FUSED_INLINE constexpr int64_t ceil_div(int64_t n, int64_t by) { return (n + by - 1) / by; }
FUSED_INLINE constexpr int64_t round_up(int64_t n, int64_t to) { return ceil_div(n, to) * to; }

// What adds weights to a cell. Exported programs store these bits.
enum Option : int64_t { kBias = 1, kProjection = 4, kPeepholes = 8, kLayerNorm = 16 };

// One direction's parameters, in the order that the ops list those present. cells/weights.h has their shapes.
enum Weight : int {
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kWeightHr,
  kPeephole,
  kGainIh,
  kGainHh,
  kGainC,
  kShiftC,
  kWeightCount
};

// A cell carries the first few of these from step to step. h is also its output.
enum State : int { kH, kC, kMostStates };

constexpr double kNormEpsilon = 1e-5;

// What the products of a float32 layer may round their operands to, on the CPU.
enum class Precision : int { full, tf32, bfloat16, int8 };

// What a layer computes, whatever its input.
struct Spec {
  int cell;     // its row in cells/cells.h
  DType dtype;  // of the input and the results
  int directions;
  int64_t input_size, hidden_size, output_size;
  bool bias, projection, peephole, layer_norm;
  Precision precision = Precision::full;

  FUSED_INLINE int64_t options() const {
    return bias * kBias | projection * kProjection | peephole * kPeepholes | layer_norm * kLayerNorm;
  }
  FUSED_INLINE int64_t width_of(int state) const { return state == kH ? output_size : hidden_size; }
};

// Element (t, b, u) lies at data[t*step_stride + (first + b)*row_stride + u*unit_stride], where `first` is
// the number of tokens before step t in packed input, and 0 otherwise. Packed views and views without a
// time axis have step_stride 0. An absent input counts as zeros; an absent result is not computed.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t step_stride = 0, row_stride = 0, unit_stride = 1;

  FUSED_INLINE explicit operator bool() const { return data != nullptr; }
  FUSED_INLINE View shifted(int64_t elements) const {
    View moved = *this;
    if (data) moved.data = static_cast<char*>(data) + elements * size_of(dtype);
    return moved;
  }
};

// Which (step, row) pairs exist. batch_sizes excludes all that follows it, and lengths excludes mask.
// What holds past a length holds under a mask too.
struct Sequence {
  int64_t steps = 0, batch = 0;          // both at least 1
  int64_t tokens = 0;                    // T*B, or the sum of batch_sizes
  const int64_t* batch_sizes = nullptr;  // (T) in host memory: packed input, validated
  const int64_t* lengths = nullptr;      // (B) on the device: the backend checks the range
  const uint8_t* mask = nullptr;         // (T, B) on the device: zero where the state is only carried on
  const uint8_t* reset = nullptr;        // (T, B) on the device

  FUSED_INLINE bool has_padding() const { return lengths || mask; }
};

// What the forward pass leaves for the backward pass.
enum class Saving : int {
  nothing,
  records,      // one for each of Sequence::tokens
  checkpoints,  // both are in cells/record.h
};

namespace cpu {
class PackedMatrix;
}

struct Direction {
  View weights[kWeightCount];  // unit_stride is 1; on the CPU, a matrix's row_stride may be instead
  View initial[kMostStates];   // (B, width), any dtype
  View dropout_mask;           // (B, P) reals, contiguous, already scaled
  const int64_t* zoneout_seed = nullptr;  // on the device; null asks for the expectation
  View output;                            // (T, B, P), zero past a length
  View final[kMostStates];                // (B, width); may be `initial` itself on the CPU
  View history[kMostStates];              // (T, B, width), zero past a length
  void* saved = nullptr;
  // For the matrices of a CPU layer that only runs forward: all or none. Their Views are then not read.
  const cpu::PackedMatrix* packed[kWeightHr + 1] = {};
};

struct Layer {
  Spec spec;
  Sequence sequence;
  View input;  // (T, B, I)
  double zoneout = 0;
  Saving saving = Saving::nothing;
  bool allow_tf32 = false;
  Direction directions[2];  // forward in time, then reverse
};

struct DirectionGradients {
  View output, final[kMostStates], history[kMostStates];  // given, with any strides
  View initial[kMostStates];                              // results
  void* weights[kWeightCount] = {};                       // results: contiguous reals, uninitialised on entry
};

// In the backward pass the Layer's own results (output, final, history) are absent.
struct LayerGradients {
  View input;  // result: contiguous, summed over the directions, zero past a length
  DirectionGradients directions[2];
  // On the CPU only: a transposed matrix gets a transposed gradient, and the matrices' have the layer's
  // dtype.
  bool like_weights = false, narrow_matrices = false;
  bool by_row = false;  // likewise, and without those two: each weight has B gradients, one after the other
};

}  // namespace fused_rnn
