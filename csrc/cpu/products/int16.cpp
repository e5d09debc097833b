#include "cpu/products/int16.h"

#include <cmath>
#include <numeric>

namespace fused_rnn::cpu {
namespace {

constexpr int64_t kWidestPanel = 4 * kMostLanes;
// Sparser weights may hide one group of features from a unit, which a far larger group would then drown.
constexpr float kLeastMeanSpread = 0.4f;

// The typical size of a product's results above which the few unsaturated gates decide the error.
constexpr float kLargestResult = 8;

// Turns sizes into factors of at most 1, writes their inverses, and returns the largest size.
float make_balance(std::span<float> sizes, float* inverse) {
  float largest = 1e-37f;
  for (const float size : sizes) largest = size > largest && std::isfinite(size) ? size : largest;
  const float shrink = 1 / std::min(largest, 1e37f);
  for (float& size : sizes) {
    size = std::isfinite(size) ? std::max(size * shrink, 1e-30f) : 1;
    *inverse++ = 1 / size;
  }
  return largest;
}

bool are_dense(std::span<const float> spreads) {
  return std::ranges::min(spreads) >= kLeastSpread &&
         std::reduce(spreads.begin(), spreads.end()) >= kLeastMeanSpread * spreads.size();
}

}  // namespace

Int16Packer::Int16Packer(Arena& arena, const IntegerKernels& integers, const MatrixKernels& reals,
                         int64_t depth, int64_t columns)
    : integers_(integers),
      reals_(reals),
      depth_(integers.scaled(depth)),
      inverse_(arena.allocate<float>(depth)),
      spreads_(arena.allocate<float>(columns)),
      rounded_(arena.rows(kWidestPanel, 1, depth_.words() + kMostLanes, DType::float32)) {}

Rounding Int16Packer::rounding(const Block& to, int64_t count) const {
  return {.to = to,
          .count = count,
          .depth = depth_,
          .balance = inverse_,
          .gain = 1 / kLeftGain,
          .spreads = spreads_};
}

void Int16Packer::balance_rows(Balance& balance, const Block& source, int64_t gates, int64_t units) const {
  std::fill_n(balance.factors, round_up(depth_.values, reals_.lanes), 0.f);
  for (int64_t gate = 0; gate < gates; ++gate)
    integers_.add_sizes_of_columns(balance.factors, source.from_gate(gate), units, depth_.values);
  const float sum = make_balance({balance.factors, size_t(depth_.values)}, inverse_);
  balance.largest_norm = kLargestResult * gates * units / (1.2f * sum);
}

bool Int16Packer::pack_rows(const PanelGrid& grid, const Block& source, int64_t units,
                            int64_t gate_columns) const {
  int64_t gate = 0, unit = 0;
  grid.pack(reals_, [&](int64_t first, int64_t count) {
    const char* rows[kWidestPanel];
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = source.at(std::min(unit, units - 1), gate);
      if (++unit == gate_columns) unit = 0, ++gate;
    }
    Rounding job = rounding(rounded_, count);
    job.from_rows = rows, job.spreads += first;
    integers_.round_rows(job);
    return rounded_;
  });
  return are_dense({spreads_, size_t(grid.columns)});
}

bool Int16Packer::pack_columns(const PanelGrid& grid, Balance& balance, const Block& source) const {
  integers_.norms_of_rows(balance.factors, source, depth_.values, grid.columns);
  const float norm = make_balance({balance.factors, size_t(depth_.values)}, inverse_);
  balance.largest_norm = kLargestResult * std::sqrt(float(grid.columns)) / norm;
  Rounding job = rounding({grid.data}, grid.columns);
  job.from = source;
  integers_.round_columns(job, grid.width());
  return are_dense({spreads_, size_t(grid.columns)});
}

Int16Gradient::Int16Gradient(Arena& arena, const IntegerKernels& integers, const MatrixKernels& reals,
                             int64_t tokens, int64_t width)
    : integers_(integers),
      reals_(reals),
      balance_(arena.allocate<float>(tokens)),
      inverse_(arena.allocate<float>(tokens)) {
  const int64_t column_bytes = 4 * integers.scaled(tokens).words();
  left_ = arena.allocate(kAdjointPanelColumns * column_bytes);
  right_ = arena.allocate(round_up(width, reals.lanes) * column_bytes);
}

// The adjoints give the balance, so it is each column of the gradient that is accurate: that of a small
// feature, and that of an outlier whose token saturated.
void Int16Gradient::multiply(const Product& product, const Block& right, bool adjoints_are_right) const {
  const ScaledDepth depth = integers_.scaled(product.depth);
  integers_.norms_of_rows(balance_, adjoints_are_right ? right : product.a, product.depth,
                          adjoints_are_right ? product.columns : product.rows);
  make_balance({balance_, size_t(product.depth)}, inverse_);
  const auto round = [&](char* to, const Block& from, int64_t count, int64_t width, bool are_adjoints) {
    integers_.round_columns({{to},
                             from,
                             nullptr,
                             count,
                             depth,
                             are_adjoints ? inverse_ : balance_,
                             are_adjoints ? kLeftGain : 1 / kLeftGain},
                            width);
  };
  PanelGrid grid = PanelGrid::of_integers(depth, product.columns, reals_.panel_vectors, reals_.lanes);
  grid.data = right_;
  round(right_, right, grid.columns, grid.width(), adjoints_are_right);
  const Panels panels = grid.panels(0, grid.columns);
  for (int64_t row = 0; row < product.rows; row += kAdjointPanelColumns) {
    Product part = product;
    part.rows = std::min(kAdjointPanelColumns, product.rows - row);
    part.c = product.c.from_row(row);
    part.a = {left_, 4 * round_up(part.rows, reals_.lanes)};
    round(left_, product.a.from_unit(row), part.rows, kAdjointPanelColumns, !adjoints_are_right);
    integers_.multiply(part, panels);
  }
}

}  // namespace fused_rnn::cpu
