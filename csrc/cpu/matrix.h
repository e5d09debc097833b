// The right operand of repeated products, either packed on first use or read as it lies.
#pragma once

#include "cpu/arena.h"
#include "cpu/kernels.h"

namespace fused_rnn::cpu {

class Matrix {
 public:
  enum class Layout {
    across_depth,         // the source is (depth, columns)
    cached_across_depth,  // the same, in a buffer that is in the cache and readable in whole vectors
    along_depth,          // the source is (columns, depth), its rows in `gates` runs
  };
  struct Shape {
    int64_t depth, columns, gates = 1;
  };

  Matrix() = default;
  Matrix(Arena& arena, const MatrixKernels& kernels, Layout layout, Shape largest, DType dtype, bool packed);

  void bind(const Block& source) { bind(source, shape_); }
  void bind(const Block& source, Shape shape);

  // Fills in the product's columns and depth.
  void multiply(Product product);

 private:
  void prepare();

  const MatrixKernels* kernels_ = nullptr;
  Layout layout_ = Layout::across_depth;
  Shape shape_{};
  bool packed_ = false, prepared_ = false;
  char* storage_ = nullptr;
  Block source_;
  Panels panels_{};
};

}  // namespace fused_rnn::cpu
