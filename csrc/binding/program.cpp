#include "binding/program.h"

#include <bit>
#include <limits>

namespace fused_rnn::binding {
namespace {

using namespace program;

constexpr int64_t kLargest = 1 << 30;

#define FUSED_OPERANDS(name, operands, value) operands,
constexpr int kOperandCounts[] = {FUSED_LANE_OPS(FUSED_OPERANDS)};
#undef FUSED_OPERANDS

constexpr unsigned bit(Kind kind) { return 1u << int(kind); }
constexpr unsigned kWritable = bit(Kind::state) | bit(Kind::sequence) | bit(Kind::step) | bit(Kind::chunk);
constexpr unsigned kCallers = bit(Kind::given) | bit(Kind::sequence);
constexpr unsigned kReadable = kWritable | bit(Kind::given) | bit(Kind::literal);

}  // namespace

ProgramCall::ProgramCall(const Array& words, std::span<const Array> operands, int64_t steps, int64_t batch,
                         bool reverse)
    : operands_(operands) {
  if (!words || operands.empty() || !operands[0].is_real() || size_of(operands[0].dtype()) < 4)
    fail("a program needs its words, and operands in float32 or float64");
  if (steps < 1 || batch < 1 || batch > kLargest) fail("a program needs at least one step and one row");
  expect(words, "a program's words", {words.shape[0]}, Element::int64, kHost);
  words_ = {static_cast<const int64_t*>(words.data), size_t(words.shape[0])};
  program_ = {operands[0].dtype(), steps, batch, reverse};

  for (int64_t left = next(1, words_.size()); left > 0; --left) buffers_.push_back(read_buffer());
  if (next(0, 1)) program_.live = read_place(bit(Kind::given), 1);
  for (int64_t left = next(0, words_.size()); left > 0; --left) stages_.push_back(read_stage());
  const Instruction* instructions = instructions_.data();
  for (Stage& stage : stages_) stage.instructions = instructions, instructions += stage.count;
  program_.buffers = buffers_.data(), program_.buffer_count = buffers_.size();
  program_.stages = stages_.data(), program_.stage_count = stages_.size();
}

int64_t ProgramCall::next(int64_t least, int64_t most) {
  if (words_.empty()) fail("the program ends too soon");
  const int64_t word = words_[0];
  if (word < least || word > most) fail("the program has ", word, " in place of ", least, " to ", most);
  words_ = words_.subspan(1);
  return word;
}

const Array& ProgramCall::read_operand() {
  const Array& operand = operands_[next(0, operands_.size() - 1)];
  if (!operand) fail("a program's operand is missing");
  expect(operand, "a program's operand", operand.shape, operands_[0].element, operands_[0].device);
  return operand;
}

Buffer ProgramCall::read_buffer() {
  Buffer buffer{Kind(next(0, int(Kind::count) - 1)), next(1, kLargest)};
  if (buffer.kind == Kind::literal) {
    using Words = std::numeric_limits<int64_t>;
    buffer.literal = std::bit_cast<double>(next(Words::min(), Words::max()));
  } else if (buffer.kind == Kind::reg) {
    buffer.rows = next(0, kMostInstructions - 1);  // its number
  } else if (buffer.kind == Kind::sum || buffer.kind == Kind::matrix) {
    buffer.rows = next(1, kLargest);
  }
  if (buffer.kind == Kind::matrix) {
    const Array& matrix = read_operand();
    expect(matrix, "a program's matrix", {buffer.rows, buffer.width}, matrix.element, matrix.device);
    View& view = buffer.source = matrix.rows();
    if (matrix.contiguous()) view.row_stride = buffer.width, view.unit_stride = 1;
    if (view.unit_stride == 1 ? view.row_stride < buffer.width
                              : view.row_stride != 1 || view.unit_stride < buffer.rows)
      fail("a program's matrix must have adjacent rows or columns, which do not overlap");
  } else if (buffer.kind == Kind::given || (buffer.kind == Kind::state && next(0, 1))) {
    const Array& given = read_operand();
    const int64_t sizes[] = {buffer.width, program_.batch, buffer.kind == Kind::given ? program_.steps : 1};
    int64_t strides[] = {1, 0, 0};
    bool fits = given.dim() <= 3 && (given.dim() ? given.shape[given.dim() - 1] : 1) == buffer.width;
    for (int axis = given.dim() - 1, i = 0; fits && axis >= 0; --axis, ++i) {
      if (given.shape[axis] == 1) continue;
      fits = given.shape[axis] == sizes[i];
      strides[i] = given.strides[axis];
    }
    if (!fits || strides[0] != 1)
      fail("an operand of shape ", given.shape, " does not give ", buffer.width,
           " adjacent columns to each row");
    buffer.source = {given.data, program_.real, strides[2], strides[1]};
  }
  return buffer;
}

Place ProgramCall::read_place(unsigned kinds, int64_t width, int64_t rows) {
  const int index = next(0, buffers_.size() - 1);
  const Buffer& buffer = buffers_[index];
  if (!(bit(buffer.kind) & kinds)) fail("the program's buffer ", index, " is of the wrong kind");
  return {index, next(0, buffer.kind == Kind::reg ? 0 : buffer.width - width),
          rows ? next(0, buffer.rows - rows) : 0};
}

Stage ProgramCall::read_stage() {
  Stage stage{.work = Work(next(0, int(Work::count) - 1)), .width = next(1, kLargest)};
  const unsigned allowed = program_.live ? ~kCallers : ~0u;
  if (stage.work == Work::lanes) {
    stage.count = next(1, kMostInstructions);
    for (int i = 0; i < stage.count; ++i) instructions_.push_back(read_instruction(stage.width));
  } else if (stage.work == Work::total) {
    stage.to = read_place(kWritable & allowed, 1), stage.a = read_place(kReadable & allowed, stage.width);
  } else if (stage.work == Work::outer) {
    stage.hoisted = true, stage.depth = next(1, kLargest);
    stage.to = read_place(bit(Kind::sum), stage.width, stage.depth);
    stage.a = read_place(bit(Kind::chunk), stage.depth), stage.b = read_place(bit(Kind::chunk), stage.width);
  } else {
    stage.depth = next(1, kLargest), stage.hoisted = next(0, 1), stage.transposed = next(0, 1);
    const unsigned kinds = stage.hoisted ? bit(Kind::chunk) : kWritable & allowed;
    stage.to = read_place(kinds, stage.width), stage.a = read_place(kinds, stage.depth);
    stage.b = stage.transposed ? read_place(bit(Kind::matrix), stage.depth, stage.width)
                               : read_place(bit(Kind::matrix), stage.width, stage.depth);
    if (next(0, 1)) stage.bias = read_place(bit(Kind::given), stage.width);
  }
  return stage;
}

Instruction ProgramCall::read_instruction(int64_t width) {
  Instruction instruction{Op(next(0, int(Op::count) - 1))};
  Place* const places = instruction.places;
  places[0] = read_place(kWritable | bit(Kind::reg), width);
  for (int i = 1; i < 4; ++i) {
    places[i] = i > kOperandCounts[int(instruction.op)] ? places[0]
                : instruction.op == Op::spread          ? read_place(kReadable, 1)
                                                        : read_place(kReadable | bit(Kind::reg), width);
  }
  for (int i = 0; i < 4; ++i) {
    const Buffer& buffer = buffers_[places[i].buffer];
    instruction.reg[i] = buffer.kind == Kind::reg ? buffer.rows : -1;
    instruction.callers |= bool(bit(buffer.kind) & kCallers) << i;
  }
  return instruction;
}

Array ProgramCall::result_of(const Buffer& buffer) const {
  const Array& like = operands_[0];
  const auto dense = [&](const Shape& shape) { return Array::dense(shape, like.element, like.device); };
  if (buffer.kind == Kind::state) return dense({program_.batch, buffer.width});
  if (buffer.kind == Kind::sequence) return dense({program_.steps, program_.batch, buffer.width});
  return buffer.kind == Kind::sum ? dense({buffer.rows, buffer.width}) : Array{};
}

}  // namespace fused_rnn::binding
