#include "cpu/program/run.h"

#include <cstring>
#include <utility>

#include "cpu/passes/worker.h"

namespace fused_rnn::cpu {
namespace {

using program::Buffer, program::Kind, program::Place, program::Program, program::Work;

// The plain RNN layer whose products and element-wise work cost what the program's do.
Workload workload_of(const Program& program) {
  constexpr int64_t kInstructionCost = 6;  // in multiply-adds
  constexpr double kRealsAMeeting = 2000;  // slices hand each other every stage's results
  int64_t columns = 1, stepwise = 0, hoisted = 0;
  double meetings = 0;
  for (const program::Stage& stage : std::span(program.stages, program.stage_count)) {
    columns = std::max(columns, stage.width);
    (stage.hoisted ? hoisted : stepwise) += stage.width * (stage.depth + stage.count * kInstructionCost);
    meetings += (stage.hoisted ? 0 : 1) + program.batch * stage.width / kRealsAMeeting;
  }
  const Spec spec{.dtype = program.real,
                  .directions = 1,
                  .input_size = 1 + hoisted / columns,
                  .hidden_size = columns,
                  .output_size = 1 + stepwise / columns};
  return {.spec = spec,
          .steps = program.steps,
          .batch = program.batch,
          .tokens = program.steps * program.batch,
          .more_meetings = int(std::min(meetings, 1e6))};
}

// One thread's part. A team shares its buffers, splits each stage by column, and meets after it.
class alignas(128) ProgramWorker {
 public:
  // `leader` is slice 0 of the same team, or null for slice 0 itself.
  ProgramWorker(const Program& program, const Plan& plan, Arena& arena, int thread,
                const ProgramWorker* leader)
      : program_(program),
        plan_(plan),
        kernels_(current_kernels(program.real)),
        size_(size_of(program.real)),
        seat_(plan, thread),
        barrier_(leader ? leader->barrier_.for_member(seat_.slice) : Barrier(arena, plan.unit_slices)),
        homes_(leader ? leader->homes_ : arena.allocate<Block>(program.buffer_count)),
        now_(arena.allocate<Block>(program.buffer_count)),
        matrices_(arena.allocate<Matrix>(program.stage_count)),
        registers_(arena.allocate(program::kMostInstructions * kRegisterBytes)) {
    for (int index = 0; !leader && index < program.buffer_count; ++index)
      homes_[index] = make_home(program.buffers[index], arena);
    for (int index = 0; index < program.stage_count; ++index)
      new (matrices_ + index) Matrix(make_matrix(program.stages[index], arena));
  }

  void run() {
    const Range team = split(program_.batch, plan_.row_teams, seat_.row_team, 1);
    for_buffers(Kind::sum, [&](const Buffer& buffer, const Block& home) {
      const Range own = own_part(buffer.rows);
      std::memset(home.at(own.begin), 0, own.size * home.row_stride);
    });
    for (int64_t done = 0; done < team.size; done += plan_.block_rows) {
      first_row_ = team.begin + done, rows_ = std::min(plan_.block_rows, team.size - done);
      copy_states(false);
      for (int64_t step = 0; step < program_.steps; step += plan_.chunk_steps)
        run_chunk(step, std::min(plan_.chunk_steps, program_.steps - step));
      copy_states(true);
    }
  }

  // Adds one of `parts` parts of this team's sums to the results.
  void add_sums(int part, int parts) const {
    for_buffers(Kind::sum, [&](const Buffer& buffer, const Block& home) {
      const Range own = split(buffer.rows, parts, part, 1);
      kernels_.lane->combine(block_of(buffer.result).from_row(own.begin), home.from_row(own.begin), {}, true,
                             own.size, buffer.width);
    });
  }

 private:
  // Here a Block's gate stride is its stride in time.
  Block block_of(const View& view) const {
    return {static_cast<char*>(view.data), view.row_stride * size_, view.step_stride * size_, program_.real};
  }
  Range own_part(int64_t total) const { return split(total, plan_.unit_slices, seat_.slice, kSliceUnits); }
  Block at(const Place& place) const {
    return now_[place.buffer].from_row(place.row).from_unit(place.column);
  }
  int64_t chunk_tokens() const { return std::min(plan_.chunk_steps, program_.steps) * plan_.block_rows; }

  template <class Visitor>
  void for_buffers(Kind kind, Visitor visit) const {
    for (int index = 0; index < program_.buffer_count; ++index) {
      if (program_.buffers[index].kind == kind) visit(program_.buffers[index], homes_[index]);
    }
  }

  Block make_home(const Buffer& buffer, Arena& arena) const {
    const auto fresh = [&](int64_t rows) {
      Block block = arena.rows(rows, 1, buffer.width, program_.real);
      block.gate_stride = 0;
      return block;
    };
    switch (buffer.kind) {
      case Kind::given:
      case Kind::matrix:
        return block_of(buffer.source);
      case Kind::literal: {
        const float narrow = buffer.literal;
        char* const row = fresh(1).data;
        for (int64_t column = 0; column < buffer.width; ++column)
          size_ == 4 ? std::memcpy(row + 4 * column, &narrow, 4)
                     : std::memcpy(row + 8 * column, &buffer.literal, 8);
        return {row, 0, 0, program_.real};
      }
      case Kind::sequence:
        return block_of(buffer.result);
      case Kind::sum:
        return seat_.row_team == 0 ? block_of(buffer.result) : fresh(buffer.rows);
      case Kind::chunk:
        return fresh(chunk_tokens() + 1);  // an outer product reads whole vectors
      case Kind::reg:
        return {};
      default:
        return fresh(plan_.block_rows);
    }
  }

  Matrix make_matrix(const program::Stage& stage, Arena& arena) const {
    if (stage.work == Work::outer) {
      return Matrix(arena, *kernels_.matrix, Matrix::Layout::cached_across_depth,
                    {chunk_tokens(), stage.width}, program_.real, Packing::none);
    }
    const Range own = own_part(stage.width);
    if (stage.work != Work::product || own.size == 0) return {};
    const View& view = program_.buffers[stage.b.buffer].source;
    const int64_t depth_stride = stage.transposed ? view.unit_stride : view.row_stride;
    const int64_t column_stride = stage.transposed ? view.row_stride : view.unit_stride;
    const bool along_depth = (view.unit_stride == 1) == stage.transposed;
    const Packing packing = (stage.hoisted ? plan_.input : plan_.recurrent).packing;
    Matrix matrix(arena, *kernels_.matrix,
                  along_depth ? Matrix::Layout::along_depth : Matrix::Layout::across_depth,
                  {stage.depth, own.size, 1, stage.hoisted ? chunk_tokens() : plan_.block_rows},
                  program_.real, packing);
    const View first = view.shifted(stage.b.row * view.row_stride + stage.b.column * view.unit_stride +
                                    own.begin * column_stride);
    matrix.bind({static_cast<char*>(first.data), (along_depth ? column_stride : depth_stride) * size_, 0,
                 program_.real});
    return matrix;
  }

  void copy_states(bool out) const {
    for_buffers(Kind::state, [&](const Buffer& buffer, const Block& home) {
      const Range own = own_part(buffer.width);
      const Block inner = home.from_unit(own.begin);
      const Block outer =
          block_of(out ? buffer.result : buffer.source).from_row(first_row_).from_unit(own.begin);
      kernels_.lane->copy(out ? outer : inner, out ? inner : outer, rows_, own.size);
    });
    barrier_.meet();
  }

  void run_chunk(int64_t first_step, int64_t steps) {
    program_.for_runs([&](int first, int end) {
      const bool hoisted = program_.stages[first].hoisted;
      for (int64_t step = 0; step < (hoisted ? 1 : steps); ++step) {
        enter_step(first_step + step, step);
        for (int index = first; index < end; ++index) {
          run_stage(index, hoisted ? steps * rows_ : rows_, (first_step + step) & 1);
          barrier_.meet();
        }
      }
    });
  }

  void enter_step(int64_t step, int64_t step_of_chunk) {
    const int64_t t = program_.reverse ? program_.steps - 1 - step : step;
    for (int index = 0; index < program_.buffer_count; ++index) {
      const Kind kind = program_.buffers[index].kind;
      const Block& home = homes_[index];
      const int64_t row = kind == Kind::given || kind == Kind::sequence ? first_row_
                          : kind == Kind::chunk                         ? step_of_chunk * rows_
                                                                        : 0;
      now_[index] = home.moved(row * home.row_stride + t * home.gate_stride);
    }
    steps_left_ = program_.steps - 1 - step;
  }

  // The sequences' rows at the next step, for the step's first product to fetch.
  const Lookahead* take_lookahead() {
    if (std::exchange(steps_left_, 0) == 0 || plan_.unit_slices > 1) return nullptr;
    lookahead_.count = 0;
    for (int index = 0; index < program_.buffer_count && lookahead_.count < int(std::size(lookahead_.spans));
         ++index) {
      const Block& rows = now_[index];
      const int64_t row_bytes = program_.buffers[index].width * size_;
      if (rows.gate_stride == 0 || rows.row_stride != row_bytes || row_bytes < 64) continue;
      const char* next = rows.data + (program_.reverse ? -rows.gate_stride : rows.gate_stride);
      lookahead_.spans[lookahead_.count++] = {next, rows_ * row_bytes};
    }
    return &lookahead_;
  }

  void run_stage(int index, int64_t rows, bool backwards) {
    const program::Stage& stage = program_.stages[index];
    Matrix& matrix = matrices_[index];
    const Range own = own_part(stage.work == Work::total   ? rows
                               : stage.work == Work::outer ? stage.depth
                                                           : stage.width);
    if (own.size == 0) return;
    if (stage.work == Work::lanes) {
      kernels_.lane->interpret({stage, now_, registers_, rows, own.begin, own.size});
    } else if (stage.work == Work::total) {
      kernels_.lane->sum_rows(at(stage.to).from_row(own.begin), at(stage.a).from_row(own.begin), own.size,
                              stage.width);
    } else if (stage.work == Work::product) {
      matrix.multiply({.c = at(stage.to).from_unit(own.begin),
                       .a = at(stage.a),
                       .rows = rows,
                       .bias = stage.bias ? at(stage.bias).from_unit(own.begin).data : nullptr,
                       .backwards = backwards && !stage.hoisted,
                       .lookahead = stage.hoisted ? nullptr : take_lookahead()});
    } else {
      matrix.bind(at(stage.b), {rows, stage.width});
      matrix.multiply({.c = at(stage.to).from_row(own.begin),
                       .a = at(stage.a).from_unit(own.begin),
                       .rows = own.size,
                       .accumulate = true,
                       .a_transposed = true});
    }
  }

  const Program& program_;
  const Plan& plan_;
  const Kernels kernels_;
  const int64_t size_;
  const Seat seat_;
  const Barrier barrier_;
  Block *const homes_, *const now_;  // for each buffer: its first row of all, and at this step
  Matrix* const matrices_;           // for each stage
  char* const registers_;
  int64_t first_row_ = 0, rows_ = 0, steps_left_ = 0;
  Lookahead lookahead_;
};

}  // namespace

void run_program(const Program& program, int pool_size) {
  const ScopedArena scope;
  Arena& arena = scope;
  for (Threads threads{pool_size};;) {
    const Plan plan = make_plan(workload_of(program), threads);
    const int count = plan.threads();
    ProgramWorker* workers = arena.allocate<ProgramWorker>(count);
    for (int thread = 0; thread < count; ++thread) {
      const int slice = Seat(plan, thread).slice;
      new (workers + thread)
          ProgramWorker(program, plan, arena, thread, slice ? workers + thread - slice : nullptr);
    }
    const Barrier everyone(arena, count);
    threads.granted = run_together(count, pool_size, [&](int thread) {
      workers[thread].run();
      if (plan.row_teams > 1) everyone.for_member(thread).meet();
      for (int team = 1; team < plan.row_teams; ++team)
        workers[team * plan.unit_slices].add_sums(thread, count);
    });
    if (threads.granted >= count) return;
  }
}

}  // namespace fused_rnn::cpu
