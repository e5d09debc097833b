// A weight matrix that is packed once, for every plan and any number of threads. It never changes.
#pragma once

#include <vector>

#include "cpu/products/int16.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/pages.h"

namespace fused_rnn::cpu {

// Some units of some gates.
struct GateRange {
  int64_t first_gate, gates, first_unit, units;
};

class PackedMatrix {
 public:
  // The matrix is (gates * units, depth), contiguous.
  struct Shape {
    int64_t gates, units, depth;
  };

  // From float32 or float64. With Precision::tf32 it also holds int16, if that suits the weights.
  PackedMatrix(const InstructionSet& set, Shape shape, const void* values, DType dtype, Precision precision);
  // The matrix is values * row_scales[:, None] * column_scales. No value is -128.
  PackedMatrix(const InstructionSet& set, Shape shape, const int8_t* values, const float* row_scales,
               const float* column_scales);

  // What it was made from, exactly.
  void unpack(void* values) const;
  void unpack(int8_t* values, float* row_scales, float* column_scales) const;

  const Shape& shape() const { return shape_; }
  DType dtype() const { return reals_.operand; }
  Precision precision() const { return precision_; }
  const InstructionSet& instruction_set() const { return set_; }
  int64_t bytes() const { return real_pages_.size() + integer_pages_.size() + 4 * factors_.size(); }

  const MatrixKernels& reals() const { return reals_; }
  const IntegerKernels* integers() const { return integers_; }  // null if it holds none
  const Balance& balance() const { return balance_; }
  void cut_reals(const GateRange& range, Pieces& pieces) const { cut(real_grid_, range, pieces); }
  void cut_integers(const GateRange& range, Pieces& pieces) const { cut(integer_grid_, range, pieces); }

 private:
  PackedMatrix(const InstructionSet& set, Shape shape, DType dtype, Precision precision);
  int64_t columns() const { return (shape_.gates - 1) * gate_columns_ + shape_.units; }
  int64_t panel_vectors() const;
  TightPages allocate(PanelGrid& grid) const;
  void allocate_integers();
  void cut(const PanelGrid& grid, const GateRange& range, Pieces& pieces) const;
  template <class Fill>
  void pack_each_row(const PanelGrid& grid, Fill fill) const;
  template <class Visitor>
  void unpack_each_row(const PanelGrid& grid, Visitor visit) const;

  const InstructionSet& set_;
  const Shape shape_;
  const Precision precision_;
  const MatrixKernels& reals_;
  const IntegerKernels* integers_;
  const int64_t gate_columns_;  // the units, and any padding after them
  TightPages real_pages_, integer_pages_;
  PanelGrid real_grid_{}, integer_grid_{};
  std::vector<float> factors_;
  Balance balance_;
};

}  // namespace fused_rnn::cpu
