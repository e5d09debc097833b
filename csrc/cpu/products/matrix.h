// The right operand of repeated products, packed or read as it lies.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runtime/arena.h"

namespace fused_rnn::cpu {

enum class Packing {
  none,      // read as it lies
  whole,     // packed at the first product, for all of them
  by_panel,  // for a single product: each panel is packed just before its turn, so it is still in the cache
};

class Matrix {
 public:
  enum class Layout {
    across_depth,         // the source is (depth, columns)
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

  void bind(const Block& source) { bind(source, shape_); }
  void bind(const Block& source, Shape shape);

  // Fills in the product's columns and depth.
  void multiply(Product&& product);

 private:
  void prepare();
  Panels packed_panels(int64_t columns) const;
  void multiply_by_panel(const Product& product);

  const MatrixKernels* kernels_ = nullptr;
  Layout layout_ = Layout::across_depth;
  Shape shape_{};
  Packing packing_ = Packing::none;
  bool prepared_ = false;
  char* storage_ = nullptr;
  Block source_;
  Panels panels_{};
};

}  // namespace fused_rnn::cpu
