#include "cuda/program_loop.h"

#include <algorithm>
#include <span>
#include <vector>

#include "cuda/kernels.h"

namespace fused_rnn::cuda {
namespace {

using program::Buffer, program::Kind, program::Op, program::Place, program::Program, program::Work;

class ProgramLoop {
 public:
  ProgramLoop(Device& device, const Program& program)
      : device_(device), program_(program), buffers_(program.buffers, program.buffer_count) {}
  ~ProgramLoop() { device_.release(); }

  void run() {
    int64_t step_bytes = 1;
    for (const Buffer& buffer : buffers_)
      step_bytes += (buffer.kind == Kind::chunk) * program_.batch * buffer.width * size_of(program_.real);
    chunk_steps_ = std::clamp<int64_t>(device_.limits().chunk_bytes / step_bytes, 1, program_.steps);
    for (const Buffer& buffer : buffers_) homes_.push_back(make_home(buffer));
    for (first_step_ = 0; first_step_ < program_.steps; first_step_ += chunk_steps_)
      run_chunk(std::min(chunk_steps_, program_.steps - first_step_));
  }

 private:
  View make_home(const Buffer& buffer) {
    const int64_t size = size_of(program_.real), batch = program_.batch;
    const auto fresh = [&](int64_t rows, int64_t step_stride) {
      return View{device_.allocate(rows * buffer.width * size), program_.real, step_stride, buffer.width};
    };
    if (buffer.kind == Kind::step) return fresh(batch, 0);
    if (buffer.kind == Kind::chunk) return fresh(chunk_steps_ * batch, batch * buffer.width);
    if (buffer.kind == Kind::literal) {
      const View row{fresh(1, 0).data, program_.real};
      device_.launch(literal_kernel(program_.real), utility_launch(buffer.width),
                     {row.data, buffer.width, buffer.literal});
      return row;
    }
    if (buffer.kind == Kind::state && buffer.source) {
      copy({buffer.result.data, buffer.width}, {buffer.source.data, buffer.source.row_stride}, batch,
           buffer.width);
    } else if (buffer.kind == Kind::state || buffer.kind == Kind::sum) {
      device_.fill(buffer.result.data, 0,
                   (buffer.kind == Kind::sum ? buffer.rows : batch) * buffer.width * size);
    }
    return buffer.result ? buffer.result : buffer.source;
  }

  // At the chunk's step number `step`.
  Address at(const Place& place, int64_t step) const {
    const View& home = homes_[place.buffer];
    const bool is_reversed = program_.reverse && buffers_[place.buffer].kind != Kind::chunk;
    const int64_t time = buffers_[place.buffer].kind == Kind::chunk ? step
                         : is_reversed                              ? program_.steps - 1 - first_step_ - step
                                                                    : first_step_ + step;
    const int64_t offset =
        time * home.step_stride + place.row * home.row_stride + place.column * home.unit_stride;
    return {home.shifted(offset).data, home.row_stride, is_reversed ? -home.step_stride : home.step_stride};
  }

  Matrix matrix_at(const Place& place, int64_t step) const {
    const View& home = homes_[place.buffer];
    const bool by_column = home.unit_stride != 1;
    return {at(place, step).data, program_.real, by_column ? home.unit_stride : home.row_stride, 0,
            by_column};
  }

  void copy(const Address& to, const Address& from, int64_t rows, int64_t width) {
    device_.launch(interpreter_kernel(program_.real), utility_launch(rows * width),
                   {rows, width, 1, 1, {{Op::copy, {-1, -1, -1, -1}, {to, from}}}});
  }

  void run_chunk(int64_t steps) {
    program_.for_runs([&](int first, int end) {
      const program::Stage& stage = program_.stages[first];
      if (stage.hoisted) return run_stage(stage, 0, steps * program_.batch);
      if (end == first + 1 && stage.work == Work::lanes) return interpret(stage, 0, steps);  // no lane waits
      for (int64_t step = 0; step < steps; ++step) {
        for (int index = first; index < end; ++index) run_stage(program_.stages[index], step, program_.batch);
      }
    });
  }

  void interpret(const program::Stage& stage, int64_t step, int64_t steps) {
    InterpreterParams params{program_.batch, stage.width, steps, stage.count};
    for (int index = 0; index < stage.count; ++index) {
      const program::Instruction& given = stage.instructions[index];
      InterpreterParams::Instruction& instruction = params.instructions[index] = {given.op};
      for (int i = 0; i < 4; ++i)
        instruction.reg[i] = given.reg[i], instruction.addresses[i] = at(given.places[i], step);
    }
    device_.launch(interpreter_kernel(program_.real), utility_launch(program_.batch * stage.width), params);
  }

  void run_stage(const program::Stage& stage, int64_t step, int64_t rows) {
    if (stage.work == Work::lanes) return interpret(stage, step, 1);
    if (stage.work == Work::total) {
      return device_.launch(total_kernel(program_.real), utility_launch(rows * kWarpSize),
                            {at(stage.to, step), at(stage.a, step), rows, stage.width});
    }
    const Matrix a = matrix_at(stage.a, step), to = matrix_at(stage.to, step);
    const Matrix b = matrix_at(stage.b, step);
    if (stage.work == Work::outer) {
      return device_.multiply({.a = a.transposed(),
                               .b = b,
                               .c = to,
                               .m = stage.depth,
                               .n = stage.width,
                               .k = rows,
                               .accumulate = true});
    }
    if (stage.bias) copy(at(stage.to, step), {at(stage.bias, step).data}, rows, stage.width);
    device_.multiply({.a = a,
                      .b = stage.transposed ? b.transposed() : b,
                      .c = to,
                      .m = rows,
                      .n = stage.width,
                      .k = stage.depth,
                      .accumulate = bool(stage.bias)});
  }

  Device& device_;
  const Program& program_;
  const std::span<const Buffer> buffers_;
  std::vector<View> homes_;
  int64_t chunk_steps_ = 0, first_step_ = 0;
};

}  // namespace

void run_program(Device& device, const Program& program) { ProgramLoop(device, program).run(); }

}  // namespace fused_rnn::cuda
