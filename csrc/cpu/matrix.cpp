#include "cpu/matrix.h"

namespace fused_rnn::cpu {
namespace {

constexpr int64_t kPackedDepthBlock = 1024;
// Few rows at a time, so that a matrix read as it lies is read nearly in order.
constexpr int64_t kLyingDepthBlock = 32;

int64_t word_bytes(const MatrixKernels& kernels) { return size_of(kernels.operand) * kernels.per_word; }

}  // namespace

Matrix::Matrix(Arena& arena, const MatrixKernels& kernels, Layout layout, Shape largest, DType dtype,
               bool packed)
    : kernels_(&kernels), layout_(layout), shape_(largest), packed_(packed) {
  const bool across = layout != Layout::along_depth;
  if (across && (dtype != kernels.operand || kernels.per_word > 1)) packed_ = true;
  if (!packed_ && layout != Layout::across_depth) return;
  const int64_t columns = packed_ ? round_up(largest.columns, kernels.lanes) : kernels.panel_columns;
  storage_ = arena.allocate(ceil_div(largest.depth, kernels.per_word) * columns * word_bytes(kernels));
}

void Matrix::bind(const Block& source, Shape shape) {
  source_ = source;
  shape_ = shape;
  prepared_ = false;
}

void Matrix::prepare() {
  const MatrixKernels& kernels = *kernels_;
  const auto [depth, columns, gates] = shape_;
  const int64_t word = word_bytes(kernels), width = kernels.panel_columns;
  const int64_t words = ceil_div(depth, kernels.per_word), tail = columns % width, whole = columns - tail;
  const int64_t tail_stride = round_up(tail, kernels.lanes) * word;
  prepared_ = true;
  if (packed_) {
    if (layout_ == Layout::along_depth) {
      kernels.pack_rows(storage_, source_, depth, columns, gates);
    } else {
      kernels.pack(storage_, source_, depth, columns, width);
    }
    panels_ = {storage_,    words * width * word, width * word, storage_ + whole * words * word,
               tail_stride, kPackedDepthBlock};
    return;
  }
  const bool cached = layout_ == Layout::cached_across_depth;
  const Block last = source_.from_unit(whole);
  panels_ = {source_.data,       width * word,
             source_.row_stride, last.data,
             source_.row_stride, columns > 4 * width && !cached ? kLyingDepthBlock : kPackedDepthBlock};
  if (!cached && tail % kernels.lanes != 0) {  // whole vectors would run past the matrix's end
    kernels.pack(storage_, last, depth, tail, width);
    panels_.tail = storage_, panels_.tail_depth_stride = tail_stride;
  }
}

void Matrix::multiply(Product product) {
  product.columns = shape_.columns, product.depth = shape_.depth;
  if (product.columns == 0) return;
  if (!packed_ && layout_ == Layout::along_depth)
    return kernels_->multiply_by_rows(product, source_, shape_.gates);
  if (!prepared_) prepare();
  kernels_->multiply(product, panels_);
}

}  // namespace fused_rnn::cpu
