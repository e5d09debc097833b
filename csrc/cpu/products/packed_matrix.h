// A weight matrix that is packed once, for every plan and any number of threads. It never changes.
#pragma once

#include <vector>

#include "cpu/plan/range.h"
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
    // The plan that it is to suit best, if one is known. Under another, threads read parts of panels.
    int64_t slices = 0, rows = 0;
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
  int64_t bytes() const { return real_store_.pages.size + integer_store_.pages.size + 4 * factors_.size(); }

  const MatrixKernels& reals() const { return reals_; }
  const IntegerKernels* integers() const { return integers_; }  // null if it holds none
  const Balance& balance() const { return balance_; }
  void cut_reals(const GateRange& range, Pieces& pieces) const { cut(real_store_, range, pieces); }
  void cut_integers(const GateRange& range, Pieces& pieces) const { cut(integer_store_, range, pieces); }

 private:
  // One slice's units, gate after gate.
  struct Part {
    Range units;
    int64_t gate_columns;  // the units, and any padding after them
    PanelGrid grid;
  };
  struct Store {
    std::vector<Part> parts;
    TightPages pages;
  };

  PackedMatrix(const InstructionSet& set, Shape shape, DType dtype, Precision precision);
  Store allocate(PanelGrid like) const;
  void allocate_integers();
  void cut(const Store& store, const GateRange& range, Pieces& pieces) const;
  template <class Fill>
  void pack_each_row(const Store& store, Fill fill) const;
  template <class Visitor>
  void unpack_each_row(const Store& store, Visitor visit) const;

  const Shape shape_;
  const Precision precision_;
  const MatrixKernels& reals_;
  const IntegerKernels* integers_;
  Store real_store_, integer_store_;
  std::vector<float> factors_;
  Balance balance_;
};

}  // namespace fused_rnn::cpu
