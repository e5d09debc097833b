// A user's cell, or its adjoint, as plain data. fused_rnn/_scan/lower.py writes it; binding/program.cpp
// checks it.
//
// Time is cut into chunks, and each chunk runs every stage in order. A run of stages that are not hoisted is
// repeated for each step of the chunk. A hoisted stage runs once, on the rows of all those steps.
#pragma once

#include "core/problem.h"
#include "core/stage.h"

namespace fused_rnn::program {

// The element-wise operations: name, number of operands, and value. Comparisons give 0 or 1. `spread` repeats
// a row's one value, so its loads are the backend's concern. first_second does the work of those two.
// clang-format off
#define FUSED_LANE_OPS(X)                                    \
  X(copy, 1, a)                                              \
  X(spread, 1, a)                                            \
  X(add, 2, a + b)                                           \
  X(sub, 2, a - b)                                           \
  X(mul, 2, a * b)                                           \
  X(div, 2, a / b)                                           \
  X(mul_add, 3, a * b + c)                                   \
  X(neg, 1, -a)                                              \
  X(abs, 1, a <= 0 ? 0 - a : a)                              \
  X(minimum, 2, a == a ? (a < b ? a : b) : a)                \
  X(maximum, 2, a == a ? (a > b ? a : b) : a)                \
  X(less, 2, a < b ? V{} + 1 : V{})                          \
  X(less_equal, 2, a <= b ? V{} + 1 : V{})                   \
  X(equal, 2, a == b ? V{} + 1 : V{})                        \
  X(where, 3, a != 0 ? b : c)                                \
  X(round, 1, Functions<V>::round(a))                        \
  X(sqrt, 1, Functions<V>::sqrt(a))                          \
  X(pow, 2, Functions<V>::pow(a, b))                         \
  X(exp, 1, Functions<V>::exp(a))                            \
  X(expm1, 1, Functions<V>::expm1(a))                        \
  X(log, 1, Functions<V>::log(a))                            \
  X(log1p, 1, Functions<V>::log1p(a))                        \
  X(sin, 1, Functions<V>::sin(a))                            \
  X(cos, 1, Functions<V>::cos(a))                            \
  X(erf, 1, Functions<V>::erf(a))                            \
  X(atan, 1, Functions<V>::atan(a))                          \
  X(sigmoid, 1, Activation<V>::sigmoid(a))                   \
  X(tanh, 1, Activation<V>::tanh(a))                         \
  X(through_sigmoid, 2, a * sigmoid_slope(b))                \
  X(through_tanh, 2, a * tanh_slope(b))                      \
  X(add_sigmoid, 2, Activation<V>::sigmoid(a + b))           \
  X(add_tanh, 2, Activation<V>::tanh(a + b))                 \
  X(mul_through_sigmoid, 3, a * b * sigmoid_slope(c))        \
  X(mul_through_tanh, 3, a * b * tanh_slope(c))
// clang-format on

#define FUSED_NAME(name, operands, value) name,
enum class Op : uint8_t { FUSED_LANE_OPS(FUSED_NAME) count };
#undef FUSED_NAME

// Each backend specialises this for its lane types.
template <class V>
struct Functions;

// Calls visit(function). function(load) is the value of the op, where load(i) gives its operand i.
template <class V, class Visitor>
FUSED_INLINE void visit_op(Op op, Visitor visit) {
#define FUSED_CASE(name, operands, value)                                     \
  case Op::name:                                                              \
    return visit([](auto load) __attribute__((always_inline)) -> V {          \
      [[maybe_unused]] const V a = load(0), b = operands > 1 ? load(1) : V{}, \
                               c = operands > 2 ? load(2) : V{};              \
      return value;                                                           \
    });
  switch (op) {
    FUSED_LANE_OPS(FUSED_CASE)
    default:;
  }
#undef FUSED_CASE
}

// Rows of reals. From `state` on they can be written, and from `step` on they are not the caller's.
enum class Kind : int {
  given,     // (T, B, width), with a stride of 0 for what does not vary
  matrix,    // (rows, width), with a stride of 1 along either
  literal,   // one value, in every row and column
  state,     // (B, width), carried from step to step; its last value is a result
  sequence,  // a (T, B, width) result
  sum,       // a (rows, width) result, to which outer products are added
  step,      // (B, width), for use within a step
  chunk,     // (steps of a chunk * B, width)
  reg,       // for use within one stage of lanes
  count
};

struct Buffer {
  Kind kind;
  int64_t width, rows;
  double literal;
  View source, result;
};

// A buffer's columns from `column` on. Of a matrix or a sum, its rows from `row` on too.
struct Place {
  int buffer = -1;
  int64_t column = 0, row = 0;
  FUSED_INLINE explicit operator bool() const { return buffer >= 0; }
};

struct Instruction {
  Op op;
  uint8_t callers;  // a bit for each place that is a given or a sequence
  int reg[4];       // of the result and the three operands: a register's number, or -1
  Place places[4];  // an operand that the op lacks repeats the result
};
// So that a stage fits in a CUDA kernel's parameters and local memory.
constexpr int kMostInstructions = 32;

enum class Work : int {
  lanes,    // `count` instructions over `width` columns
  total,    // to = the sum of `width` columns of a
  product,  // to (width) = a (depth) times the matrix b, or its transpose, plus the first row of `bias`
  outer,    // the sum `to` (depth, width) += the transpose of a (depth) times b (width); always hoisted
  count
};

struct Stage {
  Work work;
  bool hoisted, transposed;
  int64_t width, depth;
  Place to, a, b, bias;
  const Instruction* instructions;
  int count;
};

struct Program {
  DType real;
  int64_t steps, batch;  // both at least 1
  bool reverse;
  const Buffer* buffers;
  const Stage* stages;
  int buffer_count, stage_count;
  // If present, a given's column. The steps after a row's last that is not 0 there change no state or sum,
  // and their results may be zeros. Only lanes then read a given's rows or touch a sequence.
  Place live;

  // Calls run(first stage, end) for each hoisted stage, and for each run of the others.
  template <class Run>
  void for_runs(Run run) const {
    for (int first = 0, end; first < stage_count; first = end) {
      for (end = first + 1; end < stage_count && !stages[first].hoisted && !stages[end].hoisted;) ++end;
      run(first, end);
    }
  }
};

}  // namespace fused_rnn::program
