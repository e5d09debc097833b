#include "cpu/products/matrix.h"

#include <algorithm>

namespace fused_rnn::cpu {
namespace {

constexpr int64_t kPackedDepthBlock = 1024;
// Few rows at a time, so that a matrix read as it lies is read nearly in order.
constexpr int64_t kLyingDepthBlock = 32;
constexpr int64_t kDistantBytes = 3 << 20;

int64_t word_bytes(const MatrixKernels& kernels) { return size_of(kernels.operand) * kernels.per_word; }

// Few rows get wider panels, all about alike. Otherwise a last panel of one vector is bound by loads, so
// small matrices that would have one use narrower panels.
int64_t panel_vectors(const MatrixKernels& kernels, int64_t columns, int64_t rows) {
  const int64_t vectors = ceil_div(columns, kernels.lanes), widest = kernels.widest_tile(rows);
  if (widest > kernels.panel_vectors) return ceil_div(vectors, ceil_div(vectors, widest));
  return vectors <= 2 * kernels.tile_rows && vectors % kernels.panel_vectors == 1 && vectors % 2 == 0
             ? 2
             : kernels.panel_vectors;
}

}  // namespace

Matrix::Matrix(Arena& arena, const MatrixKernels& kernels, Layout layout, Shape largest, DType dtype,
               Packing packing)
    : kernels_(&kernels), layout_(layout), shape_(largest), packing_(packing) {
  // Across the depth, a panel is a thin strip of every row, and only plain reals can be read in place.
  const bool plain = dtype == kernels.operand && kernels.per_word == 1;
  if (layout != Layout::along_depth && (packing == Packing::by_panel || !plain)) packing_ = Packing::whole;
  if (packing_ == Packing::none && layout != Layout::across_depth) return;
  const int64_t columns = packing_ == Packing::whole ? round_up(largest.columns, kernels.lanes)
                                                     : kernels.panel_vectors * kernels.lanes;
  storage_ = arena.allocate(ceil_div(largest.depth, kernels.per_word) * columns * word_bytes(kernels));
}

void Matrix::bind(const Block& source, Shape shape) {
  source_ = source;
  shape_ = shape;
  prepared_ = false;
}

Panels Matrix::packed_panels(int64_t columns) const {
  // Only a matrix that is packed whole can choose its panels' width to suit few rows.
  const int64_t rows = packing_ == Packing::whole ? shape_.most_rows : kernels_->tile_rows;
  const int64_t word = word_bytes(*kernels_), vectors = panel_vectors(*kernels_, columns, rows);
  const int64_t width = vectors * kernels_->lanes, tail = columns % width;
  const int64_t column_bytes = ceil_div(shape_.depth, kernels_->per_word) * word;
  return {.data = storage_,
          .vectors = vectors,
          .count = columns / width,
          .tail_columns = tail,
          .panel_stride = width * column_bytes,
          .depth_stride = width * word,
          .tail = storage_ ? storage_ + (columns - tail) * column_bytes : nullptr,
          .tail_depth_stride = round_up(tail, kernels_->lanes) * word,
          .depth_block = kPackedDepthBlock,
          .distant = packing_ == Packing::whole && layout_ != Layout::cached_across_depth &&
                     columns * column_bytes > kDistantBytes};
}

void Matrix::prepare() {
  const MatrixKernels& kernels = *kernels_;
  const int64_t depth = shape_.depth, columns = shape_.columns;
  panels_ = packed_panels(columns);
  prepared_ = true;
  const int64_t width = panels_.vectors * kernels.lanes, tail = panels_.tail_columns;
  if (packing_ == Packing::whole) {
    if (layout_ == Layout::along_depth)
      return kernels.pack_rows(storage_, source_, depth, columns, width, shape_.gates);
    return kernels.pack(storage_, source_, depth, columns, width);
  }
  const bool cached = layout_ == Layout::cached_across_depth;
  const Block last = source_.from_unit(columns - tail);
  panels_.data = source_.data;
  panels_.panel_stride = width * word_bytes(kernels);
  panels_.depth_stride = source_.row_stride;
  if (!cached && panels_.count > 4) panels_.depth_block = kLyingDepthBlock;
  if (cached || tail % kernels.lanes == 0) {
    panels_.tail = last.data, panels_.tail_depth_stride = source_.row_stride;
  } else {  // whole vectors would run past the matrix's end
    kernels.pack(storage_, last, depth, tail, width);
    panels_.tail = storage_;
  }
}

void Matrix::multiply_by_panel(const Product& product) {
  const int64_t width = kernels_->panel_vectors * kernels_->lanes, units = shape_.columns / shape_.gates;
  for (int64_t gate = 0; gate < shape_.gates; ++gate) {
    for (int64_t unit = 0; unit < units; unit += width) {
      const int64_t column = gate * units + unit, next = unit + width < units ? unit + width : 0;
      Product part = product;
      part.a_is_distant &= column == 0;
      part.c = product.c.from_unit(column);
      part.columns = std::min(width, units - unit);
      if (product.bias) part.bias += column * size_of(product.c.dtype);
      const Lookahead next_rows{
          {{source_.at(next, gate + !next), std::min(width, units - next) * source_.row_stride}}, 1};
      part.lookahead = next || gate + 1 < shape_.gates ? &next_rows : nullptr;
      kernels_->pack_rows(storage_, source_.from_gate(gate).from_row(unit), shape_.depth, part.columns, width,
                          1);
      kernels_->multiply(part, packed_panels(part.columns));
    }
  }
}

void Matrix::multiply(Product&& product) {
  product.columns = shape_.columns, product.depth = shape_.depth;
  if (product.columns == 0) return;
  if (packing_ == Packing::by_panel) return multiply_by_panel(product);
  if (packing_ == Packing::none && layout_ == Layout::along_depth) {
    return kernels_->multiply_by_rows(product, source_, shape_.gates);
  }
  if (!prepared_) prepare();
  kernels_->multiply(product, panels_);
}

}  // namespace fused_rnn::cpu
