// What keeps int16 products as accurate as TF32's, whose rounding is relative to each value.
//
// Ours is relative to a row's norm. So a product first *balances* its depth: it divides one operand's line k
// by that line's size, and multiplies the other's by it. Each row of the result then errs as under TF32, in
// norm, whatever the other operand holds. But a saturating cell keeps just the small entries of a row. So
// float32 runs where a few values bear a row's or a column's weight, and where most gates will saturate.
#pragma once

#include <span>

#include "cpu/products/panel_grid.h"
#include "cpu/runtime/arena.h"

namespace fused_rnn::cpu {

// The left operand's scales are multiplied by this, and the right one's divided, so that those of a
// vanishing gradient underflow no sooner than its values.
constexpr float kLeftGain = 0x1p15f;
// Normal values have a spread of 0.64. At this one, a lone outlier doubles TF32's error in the others.
constexpr float kLeastSpread = 1 / 12.f;

// What the left operand's rows are multiplied by, and the norm up to which int16 then suits them.
struct Balance {
  float* factors = nullptr;  // in whole vectors
  float largest_norm = 0;
};

// Rounds weights into a grid of at most the sizes that it was made for.
class Int16Packer {
 public:
  Int16Packer(Arena& arena, const IntegerKernels& integers, const MatrixKernels& reals, int64_t depth,
              int64_t columns);

  // Each pack_ is false for weights that int16 does not suit. The source is (columns, depth) for these two.
  void balance_rows(Balance& balance, const Block& source, int64_t gates, int64_t units) const;
  // After that. Every `gate_columns` of the grid take `units` rows of one gate.
  bool pack_rows(const PanelGrid& grid, const Block& source, int64_t units, int64_t gate_columns) const;
  // The source is (depth, columns).
  bool pack_columns(const PanelGrid& grid, Balance& balance, const Block& source) const;

 private:
  Rounding rounding(const Block& to, int64_t count) const;

  const IntegerKernels& integers_;
  const MatrixKernels& reals_;
  const ScaledDepth depth_;
  float *inverse_, *spreads_;
  Block rounded_;  // a panel's columns
};

// A weight's gradient, or its transpose. Both operands have a row for each token, and one holds adjoints.
class Int16Gradient {
 public:
  // Over fewer, rounding costs more than it saves.
  static constexpr int64_t kFewestTokens = 32;

  Int16Gradient(Arena& arena, const IntegerKernels& integers, const MatrixKernels& reals, int64_t tokens,
                int64_t width);

  // The product's depth is the tokens, of which there must be some.
  void multiply(const Product& product, const Block& right, bool adjoints_are_right) const;

 private:
  const IntegerKernels& integers_;
  const MatrixKernels& reals_;
  float *balance_, *inverse_;
  char *left_, *right_;
};

// Rows of a weight's gradient whose adjoints are packed at once. Not a power of two, for the cache's sake.
constexpr int64_t kAdjointPanelColumns = 240;

}  // namespace fused_rnn::cpu
