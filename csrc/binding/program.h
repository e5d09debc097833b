// A call of the op run_program, read from its words and checked against its operands. Free of torch.
#pragma once

#include <vector>

#include "binding/array.h"
#include "core/program.h"

namespace fused_rnn::binding {

// No program is stored, so the words may change with the package. fused_rnn/_scan/encode.py describes them.
constexpr const char* kProgramSchema =
    "run_program(Tensor words, Tensor[] operands, int steps, int batch, bool reverse) -> Tensor[]";

class ProgramCall {
 public:
  // Throws unless every place that the program names lies inside its buffer.
  ProgramCall(const Array& words, std::span<const Array> operands, int64_t steps, int64_t batch,
              bool reverse);

  // allocate(array) returns the data for each result, in the buffers' order.
  template <class Allocate>
  const program::Program& with_results(Allocate allocate) {
    for (program::Buffer& buffer : buffers_) {
      Array result = result_of(buffer);
      if (!result) continue;
      result.data = allocate(result);
      buffer.result = result.over_time();
    }
    return program_;
  }

 private:
  int64_t next(int64_t least, int64_t most);
  program::Buffer read_buffer();
  const Array& read_operand();
  program::Stage read_stage();
  program::Instruction read_instruction(int64_t width);
  program::Place read_place(unsigned kinds, int64_t width, int64_t rows = 0);
  Array result_of(const program::Buffer& buffer) const;

  std::span<const int64_t> words_;  // those not yet read
  const std::span<const Array> operands_;
  std::vector<program::Buffer> buffers_;
  std::vector<program::Stage> stages_;
  std::vector<program::Instruction> instructions_;
  program::Program program_;
};

}  // namespace fused_rnn::binding
