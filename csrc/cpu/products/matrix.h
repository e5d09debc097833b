// The right operand of repeated products, packed or read as it lies.
#pragma once

#include "cpu/products/integer_product.h"

namespace fused_rnn::cpu {

enum class Packing {
  none,        // read as it lies
  whole,       // packed at the first product, for all of them
  by_panel,    // for a single product: each panel is packed just before its turn, so it is still in the cache
  beforehand,  // a PackedMatrix
};

class Matrix {
 public:
  enum class Layout {
    across_depth,         // the source is (depth, columns), its columns in `gates` runs
    cached_across_depth,  // the same, in a buffer that is in the cache and readable in whole vectors
    along_depth,          // the source is (columns, depth), its rows in `gates` runs
  };
  struct Shape {
    int64_t depth, columns, gates = 1;
    int64_t most_rows = 1 << 30;  // of the left operand
  };

  Matrix() = default;
  Matrix(Arena& arena, const MatrixKernels& kernels, Layout layout, Shape largest, DType dtype,
         Packing packing);

  // Lets products of up to `most_rows` float32 rows round to integers. It must be packed whole or beforehand.
  // If the results go through a cell, the rows that int16 does not suit stay in float32.
  void use_integers(Arena& arena, const IntegerKernels& integers, int64_t most_rows, bool feeds_a_cell);

  void bind(const Block& source) { bind(source, shape_); }
  void bind(const Block& source, Shape shape);
  void bind(const PackedMatrix& packed, const GateRange& range);

  // Fills in the product's columns and depth.
  void multiply(Product&& product);

 private:
  void prepare();
  bool pack_int16();
  Panels packed_panels(int64_t columns) const;
  void multiply_in_integers(const Product& product) const;
  void multiply_by_panel(const Product& product);
  void multiply_by_band(const Product& product);
  void multiply_by_gate(const Product& product) const;

  const MatrixKernels* kernels_ = nullptr;
  Layout layout_ = Layout::across_depth;
  Shape shape_{};
  Packing packing_ = Packing::none;
  bool prepared_ = false;
  char* storage_ = nullptr;
  Block source_;
  Panels panels_{};
  Matrix* gates_ = nullptr;   // one for each, where they are runs of the source's columns
  int64_t band_ = 0;          // the depth that is packed at a time, across it
  Pieces* pieces_ = nullptr;  // of the reals that were packed beforehand

  struct Integers {
    const IntegerKernels& kernels;
    IntegerProduct product;
    const Int16Packer* packer = nullptr;
    Balance balance;
    Matrix* exact = nullptr;  // the same weights as they lie
    bool checks_rows = false;
  };
  Integers* integers_ = nullptr;
  bool holds_integers_ = false;  // for the weights that are bound
};

}  // namespace fused_rnn::cpu
