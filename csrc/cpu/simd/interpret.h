// Runs a program's element-wise instructions, each over a few hundred lanes that stay in the first cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/functions.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

// The result and the three operands.
struct Addresses {
  char* data[4];
  int64_t row_stride[4];
  unsigned indexed;  // a bit for each whose row r is its row index[r]
  const int64_t* index;

  FUSED_INLINE char* row(int i, int64_t r) const {
    return data[i] + (indexed >> i & 1 ? index[r] : r) * row_stride[i];
  }
};

template <class Real, class Function>
__attribute__((noinline)) void apply_to_block(const Addresses& given, int64_t rows, int64_t columns,
                                              Function function) {
  Addresses at = given;
  for (int64_t row = 0; row < rows; ++row) {
    if (__builtin_expect(at.indexed, 0)) {
      FUSED_UNROLL
      for (int i = 0; i < 4; ++i) at.data[i] = given.row(i, row);
    }
    for_vectors<kLanes<Real>>(columns, [&](int64_t u, auto count) FUSED_LAMBDA {
      const auto operand = [&](int i) FUSED_LAMBDA { return load<Real>(at.data[1 + i], u, count); };
      store<Real>(at.data[0], u, function(operand), count);
    });
    FUSED_UNROLL
    for (int i = 0; i < 4; ++i) at.data[i] += at.row_stride[i];
  }
}

template <class Real>
void spread(const Addresses& at, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const Vec<Real> value = splat(read<Real>(at.row(1, row)));
    char* const to = at.row(0, row);
    for_vectors<kLanes<Real>>(columns,
                              [&](int64_t u, auto count) FUSED_LAMBDA { store<Real>(to, u, value, count); });
  }
}

template <class Real>
void interpret(const Lanes& lanes) {
  constexpr int64_t size = sizeof(Real), most_columns = kRegisterBytes / size;
  for (int64_t done = 0; done < lanes.columns; done += most_columns) {
    const int64_t columns = lesser(most_columns, lanes.columns - done), first = lanes.first_column + done;
    const int64_t register_stride = round_up(columns * size, kVectorBytes);
    const int64_t most_rows = kRegisterBytes / register_stride;
    for (int64_t row = 0; row < lanes.rows; row += most_rows) {
      const int64_t rows = lesser(most_rows, lanes.rows - row);
      for (int index = 0; index < lanes.stage.count; ++index) {
        const program::Instruction& instruction = lanes.stage.instructions[index];
        Addresses at;
        at.indexed = lanes.index ? instruction.callers : 0,
        at.index = lanes.index ? lanes.index + row : nullptr;
        FUSED_UNROLL
        for (int i = 0; i < 4; ++i) {
          const program::Place& place = instruction.places[i];
          const Block& buffer = lanes.buffers[place.buffer];
          const bool in_register = instruction.reg[i] >= 0;
          at.data[i] = in_register ? lanes.registers + instruction.reg[i] * kRegisterBytes
                                   : buffer.at(at.indexed >> i & 1 ? 0 : row) + (place.column + first) * size;
          at.row_stride[i] = in_register ? register_stride : buffer.row_stride;
        }
        if (instruction.op == program::Op::spread) {
          at.data[1] -= first * size;
          spread<Real>(at, rows, columns);
        } else {
          program::visit_op<Vec<Real>>(instruction.op, [&](auto function) FUSED_LAMBDA {
            apply_to_block<Real>(at, rows, columns, function);
          });
        }
      }
    }
  }
}

template <class Real>
void sum_rows(const Block& to, const Block& from, int64_t rows, int64_t units) {
  for (int64_t row = 0; row < rows; ++row) {
    Vec<Real> sum{};
    for_vectors<kLanes<Real>>(
        units, [&](int64_t u, auto count) FUSED_LAMBDA { sum += load<Real>(from.at(row), u, count); });
    write<Real>(to.at(row), sum_each<1>(&sum)[0]);
  }
}

}  // namespace
}  // namespace fused_rnn::cpu
