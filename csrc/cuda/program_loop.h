// A user's cell on the stepwise schedule: cuBLAS for each product, and one launch for each other stage.
#pragma once

#include "core/program.h"
#include "cuda/device.h"

namespace fused_rnn::cuda {

// A place's first element at the launch's first step. Strides are in elements.
struct Address {
  void* data;
  int64_t row_stride, step_stride;
};

// A thread takes one column of one row through `steps` steps.
struct InterpreterParams {
  struct Instruction {
    program::Op op;
    int8_t reg[4];
    Address addresses[4];
  };
  int64_t rows, width, steps;
  int count;
  Instruction instructions[program::kMostInstructions];
};
Kernel<InterpreterParams> interpreter_kernel(DType real);

// A warp sums one row.
struct TotalParams {
  Address to, from;
  int64_t rows, width;
};
Kernel<TotalParams> total_kernel(DType real);

struct LiteralParams {
  void* to;
  int64_t width;
  double value;
};
Kernel<LiteralParams> literal_kernel(DType real);

void run_program(Device& device, const program::Program& program);

}  // namespace fused_rnn::cuda
