// Products of float32 rows with weights in integers. The rows are rounded on their way in.
#pragma once

#include "cpu/products/int16.h"
#include "cpu/products/packed_matrix.h"

namespace fused_rnn::cpu {

class IntegerProduct {
 public:
  IntegerProduct(Arena& arena, const IntegerKernels& integers, int64_t most_rows, int64_t depth,
                 int64_t columns);

  void bind(const Balance& balance, const IntegerKernels& integers) {
    balance_ = balance, integers_ = &integers;
  }
  Pieces& pieces() { return pieces_; }

  void multiply(const Product& product) const {
    round(product);
    multiply_rounded(product);
  }

  // The same for int16, but exact(product) takes the rows that it does not suit. It must not accumulate.
  template <class Exact>
  void multiply(const Product& product, Exact exact) const {
    round(product);
    const auto is_unsuited = [](float spread) { return spread < kLeastSpread; };
    const int64_t unsuited = std::count_if(spreads_, spreads_ + product.rows, is_unsuited);
    if (2 * unsuited > product.rows) return exact(product);
    multiply_rounded(product);
    for (int64_t row = 0; unsuited > 0 && row < product.rows;) {
      const char* inputs[kRowsAtOnce];
      char* results[kRowsAtOnce];
      Product some = product;
      some.c = redone_, some.a_rows = inputs, some.rows = 0, some.a_is_distant = false;
      for (; row < product.rows && some.rows < kRowsAtOnce; ++row) {
        if (is_unsuited(spreads_[row]))
          inputs[some.rows] = product.a_row(row), results[some.rows++] = product.c.at(row);
      }
      exact(some);
      for (int64_t i = 0; i < some.rows; ++i) std::copy_n(redone_.at(i), 4 * product.columns, results[i]);
    }
  }

 private:
  static constexpr int64_t kRowsAtOnce = 24;

  void round(const Product& product) const {
    integers_->round_rows({rounded_, product.a, product.a_rows, product.rows, depth_, balance_.factors,
                           kLeftGain, spreads_, balance_.largest_norm});
  }
  void multiply_rounded(Product product) const {
    product.a = rounded_, product.a_rows = nullptr, product.a_is_distant = false;
    pieces_.multiply(integers_->multiply, product);
  }

  const IntegerKernels* integers_;
  const ScaledDepth depth_;
  Balance balance_;
  Block rounded_, redone_;
  float* spreads_ = nullptr;
  Pieces& pieces_;
};

inline IntegerProduct::IntegerProduct(Arena& arena, const IntegerKernels& integers, int64_t most_rows,
                                      int64_t depth, int64_t columns)
    : integers_(&integers),
      depth_(integers.scaled(depth)),
      rounded_(arena.rows(most_rows, 1, depth_.words() + kMostLanes, DType::float32)),
      pieces_(*arena.make<Pieces>()) {
  if (!integers.round_columns) return;
  redone_ = arena.rows(std::min(most_rows, kRowsAtOnce), 1, columns, DType::float32);
  spreads_ = arena.allocate<float>(most_rows);
}

}  // namespace fused_rnn::cpu
