#include "cpu/products/matrix.h"

#include <algorithm>

namespace fused_rnn::cpu {
namespace {

// Few rows at a time, so that a matrix read as it lies is read nearly in order.
constexpr int64_t kLyingDepthBlock = 32;

int64_t word_bytes(const MatrixKernels& kernels) { return size_of(kernels.operand) * kernels.per_word; }

}  // namespace

Matrix::Matrix(Arena& arena, const MatrixKernels& kernels, Layout layout, Shape largest, DType dtype,
               Packing packing)
    : kernels_(&kernels), layout_(layout), shape_(largest), packing_(packing) {
  if (packing == Packing::beforehand) {
    pieces_ = arena.make<Pieces>();
    return;
  }
  if (layout == Layout::across_depth && largest.gates > 1) {
    gates_ = arena.allocate<Matrix>(largest.gates);
    const Shape one{largest.depth, largest.columns / largest.gates, 1, largest.most_rows};
    for (int64_t gate = 0; gate < largest.gates; ++gate)
      new (gates_ + gate) Matrix(arena, kernels, layout, one, dtype, packing);
    return;
  }
  // Across the depth, a panel is a thin strip of every row, and only plain reals can be read in place.
  const bool plain = dtype == kernels.operand && kernels.per_word == 1;
  if (layout == Layout::across_depth && packing != Packing::whole && !plain) {
    band_ = std::min<int64_t>(largest.depth, packing == Packing::none ? 64 : 256);
    storage_ = arena.allocate(ceil_div(band_, kernels.per_word) * round_up(largest.columns, kernels.lanes) *
                              word_bytes(kernels));
    return;
  }
  if (layout != Layout::along_depth && (packing == Packing::by_panel || !plain)) packing_ = Packing::whole;
  if (packing_ == Packing::none && layout != Layout::across_depth) return;
  const int64_t columns = packing_ == Packing::whole ? round_up(largest.columns, kernels.lanes)
                                                     : kernels.panel_vectors * kernels.lanes;
  storage_ = arena.allocate(ceil_div(largest.depth, kernels.per_word) * columns * word_bytes(kernels));
}

void Matrix::use_integers(Arena& arena, const IntegerKernels& integers, int64_t most_rows,
                          bool feeds_a_cell) {
  for (int64_t gate = 0; gates_ && gate < shape_.gates; ++gate)
    gates_[gate].use_integers(arena, integers, most_rows, feeds_a_cell);
  if (gates_) return;
  integers_ = arena.make<Integers>(integers,
                                   IntegerProduct(arena, integers, most_rows, shape_.depth, shape_.columns));
  integers_->checks_rows = feeds_a_cell && integers.round_columns;  // int8 has nothing more exact to turn to
  if (packing_ == Packing::beforehand) return;
  if (feeds_a_cell)
    integers_->exact = arena.make<Matrix>(arena, *kernels_, layout_, shape_, DType::float32, Packing::none);
  integers_->packer = arena.make<Int16Packer>(arena, integers, *kernels_, shape_.depth, shape_.columns);
  integers_->balance.factors = arena.allocate<float>(round_up(shape_.depth, kernels_->lanes));
}

void Matrix::bind(const PackedMatrix& packed, const GateRange& range) {
  kernels_ = &packed.reals();
  prepared_ = true;
  if (packed.precision() != Precision::int8) packed.cut_reals(range, *pieces_);
  holds_integers_ = integers_ && packed.integers();
  if (!holds_integers_) return;
  integers_->product.bind(packed.balance(), *packed.integers());
  packed.cut_integers(range, integers_->product.pieces());
}

void Matrix::bind(const Block& source, Shape shape) {
  source_ = source;
  shape_ = shape;
  prepared_ = false;
  for (int64_t gate = 0; gates_ && gate < shape_.gates; ++gate) gates_[gate].bind(source.from_gate(gate));
}

Panels Matrix::packed_panels(int64_t columns) const {
  // Only a matrix that is packed whole can choose its panels' width to suit few rows.
  const int64_t rows = packing_ == Packing::whole ? shape_.most_rows : kernels_->tile_rows;
  const PanelGrid grid{storage_,
                       columns,
                       ceil_div(shape_.depth, kernels_->per_word),
                       panel_vectors(*kernels_, columns, rows),
                       kernels_->lanes,
                       word_bytes(*kernels_)};
  Panels panels = grid.panels(0, columns);
  panels.distant = packing_ == Packing::whole && layout_ != Layout::cached_across_depth &&
                   columns * grid.words * grid.word_bytes > kDistantBytes;
  return panels;
}

// The int16 take the place of the reals, which are packed only if this fails.
bool Matrix::pack_int16() {
  const int64_t columns = shape_.columns, units = columns / shape_.gates;
  PanelGrid grid =
      PanelGrid::of_integers(integers_->kernels.scaled(shape_.depth), columns,
                             panel_vectors(*kernels_, columns, shape_.most_rows), kernels_->lanes);
  grid.data = storage_;
  if (grid.words > shape_.depth) return false;
  integers_->product.pieces().clear();
  integers_->product.pieces().append(grid, 0, columns, 0);
  Balance& balance = integers_->balance;
  if (layout_ == Layout::along_depth) integers_->packer->balance_rows(balance, source_, shape_.gates, units);
  const bool suits = layout_ == Layout::along_depth
                         ? integers_->packer->pack_rows(grid, source_, units, units)
                         : integers_->packer->pack_columns(grid, balance, source_);
  integers_->product.bind(balance, integers_->kernels);
  if (integers_->exact) integers_->exact->bind(source_);
  return suits;
}

void Matrix::prepare() {
  const MatrixKernels& kernels = *kernels_;
  const int64_t depth = shape_.depth, columns = shape_.columns;
  prepared_ = true;
  holds_integers_ = integers_ && pack_int16();
  if (holds_integers_) return;
  panels_ = packed_panels(columns);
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

void Matrix::multiply_by_band(const Product& product) {
  for (int64_t k = 0; k < shape_.depth; k += band_) {
    Product part = product;
    part.depth = std::min(band_, shape_.depth - k);
    part.a_offset = k * size_of(kernels_->operand);
    part.accumulate |= k > 0, part.a_is_distant = false, part.lookahead = nullptr;
    const PanelGrid grid{storage_,
                         shape_.columns,
                         ceil_div(part.depth, kernels_->per_word),
                         panel_vectors(*kernels_, shape_.columns, product.rows),
                         kernels_->lanes,
                         word_bytes(*kernels_)};
    kernels_->pack(storage_, source_.from_row(k), part.depth, grid.columns, grid.width());
    kernels_->multiply(part, grid.panels(0, grid.columns));
  }
}

void Matrix::multiply_by_gate(const Product& product) const {
  for (int64_t i = 0; i < shape_.gates; ++i) {
    const int64_t gate = product.backwards ? shape_.gates - 1 - i : i,
                  column = gate * (shape_.columns / shape_.gates);
    Product part = product;
    part.c = product.c.from_unit(column);
    if (product.bias) part.bias += column * size_of(product.c.dtype);
    if (i > 0) part.a_is_distant = false, part.lookahead = nullptr;
    gates_[gate].multiply(std::move(part));
  }
}

void Matrix::multiply_in_integers(const Product& product) const {
  if (!integers_->checks_rows) return integers_->product.multiply(product);
  integers_->product.multiply(product, [&](Product exact) {
    pieces_ ? pieces_->multiply(kernels_->multiply, exact) : integers_->exact->multiply(std::move(exact));
  });
}

void Matrix::multiply(Product&& product) {
  product.columns = shape_.columns, product.depth = shape_.depth;
  if (product.columns == 0) return;
  if (gates_) return multiply_by_gate(product);
  if (band_) return multiply_by_band(product);
  if (packing_ == Packing::by_panel) return multiply_by_panel(product);
  if (packing_ == Packing::none && layout_ == Layout::along_depth) {
    return kernels_->multiply_by_rows(product, source_, shape_.gates);
  }
  if (!prepared_) prepare();
  if (holds_integers_) return multiply_in_integers(product);
  pieces_ ? pieces_->multiply(kernels_->multiply, product) : kernels_->multiply(product, panels_);
}

}  // namespace fused_rnn::cpu
