#include "cpu/program/run.h"

#include <cstring>
#include <utility>

#include "cpu/passes/worker.h"

namespace fused_rnn::cpu {
namespace {

using program::Buffer, program::Kind, program::Place, program::Program, program::Work;

// The program's steps and rows, each row as long as its last live step.
Sequence sequence_of(const Program& program, Arena& arena) {
  Sequence sequence{.steps = program.steps, .batch = program.batch, .tokens = program.steps * program.batch};
  if (!program.live) return sequence;
  const View& live = program.buffers[program.live.buffer].source;
  const auto is_live = [&](int64_t t, int64_t row) {
    const int64_t at = t * live.step_stride + row * live.row_stride + program.live.column;
    return program.real == DType::float32 ? static_cast<const float*>(live.data)[at] != 0
                                          : static_cast<const double*>(live.data)[at] != 0;
  };
  int64_t* const lengths = arena.allocate<int64_t>(program.batch);
  for (int64_t row = 0; row < program.batch; ++row) {
    for (lengths[row] = program.steps; lengths[row] > 0 && !is_live(lengths[row] - 1, row);) --lengths[row];
  }
  sequence.lengths = lengths;
  return sequence;
}

// The plain RNN layer whose products and element-wise work cost what the program's do.
Workload workload_of(const Program& program, const TokenOrder& order) {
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
          .tokens = std::max<int64_t>(order.tokens_before(program.steps), 1),
          .more_meetings = int(std::min(meetings, 1e6))};
}

// One thread's part. A team shares its buffers, splits each stage by column, and meets after it. Its own
// buffers have the rows by rank, so that those alive at a step are the first few.
class alignas(128) ProgramWorker {
 public:
  // `leader` is slice 0 of the same team, or null for slice 0 itself.
  ProgramWorker(const Program& program, const TokenOrder& order, const Plan& plan, Arena& arena, int thread,
                const ProgramWorker* leader)
      : program_(program),
        order_(order),
        plan_(plan),
        kernels_(current_kernels(program.real)),
        size_(size_of(program.real)),
        seat_(plan, thread),
        barrier_(leader ? leader->barrier_.for_member(seat_.slice) : Barrier(arena, plan.unit_slices)),
        homes_(leader ? leader->homes_ : arena.allocate<Block>(program.buffer_count)),
        now_(arena.allocate<Block>(program.buffer_count)),
        moving_(arena.allocate<int>(program.buffer_count), 0),
        matrices_(arena.allocate<Matrix>(program.stage_count)),
        registers_(arena.allocate(program::kMostInstructions * kRegisterBytes)),
        index_(order.reordered() ? arena.allocate<int64_t>(plan.block_rows) : nullptr) {
    for (int index = 0; !leader && index < program.buffer_count; ++index)
      homes_[index] = make_home(program.buffers[index], arena);
    for (int index = 0; index < program.buffer_count; ++index) {
      const Kind kind = program.buffers[index].kind;
      now_[index] = homes_[index];
      if (kind != Kind::given && kind != Kind::sequence && kind != Kind::chunk) continue;
      moving_ = {moving_.data(), moving_.size() + 1};
      moving_.back() = index;
    }
    for (int index = 0; index < program.stage_count; ++index)
      new (matrices_ + index) Matrix(make_matrix(program.stages[index], arena));
  }

  void run() {
    for_buffers(Kind::sum, [&](const Buffer& buffer, const Block& home) {
      const Range own = own_part(buffer.rows);
      std::memset(home.at(own.begin), 0, own.size * home.row_stride);
    });
    const int64_t end = order_.first_rank_of(seat_.row_team + 1, plan_.row_teams);
    for (first_rank_ = order_.first_rank_of(seat_.row_team, plan_.row_teams); first_rank_ < end;
         first_rank_ += rows_) {
      rows_ = std::min(plan_.block_rows, end - first_rank_);
      run_block();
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

  int64_t time(int64_t step) const { return program_.reverse ? program_.steps - 1 - step : step; }
  int64_t alive(int64_t step) const {
    return std::clamp<int64_t>(order_.alive_at(time(step)) - first_rank_, 0, rows_);
  }
  // The block's rows of one of the caller's buffers.
  Rows rows_of(const Block& whole) const { return {index_ ? whole : whole.from_row(first_rank_), index_}; }

  void run_block() {
    for (int64_t row = 0; index_ && row < rows_; ++row) index_[row] = order_.row_of(first_rank_ + row);
    if (order_.ragged()) zero_padding();
    copy_states(false);
    const int64_t room = std::min(plan_.chunk_steps, program_.steps) * rows_;
    for (int64_t first = 0, end; first < program_.steps; first = end) {
      int64_t tokens = 0;
      for (end = first; end < program_.steps && tokens + alive(end) <= room;) tokens += alive(end++);
      if (tokens > 0) run_chunk(first, tokens);
    }
    copy_states(true);
  }

  void zero_padding() const {
    for_buffers(Kind::sequence, [&](const Buffer& buffer, const Block& home) {
      const Range own = own_part(buffer.width);
      for (int64_t step = 0; step < program_.steps; ++step) {
        const Rows rows = rows_of(home.from_gate(time(step)).from_unit(own.begin));
        kernels_.lane->copy(rows.from_row(alive(step)), {}, rows_ - alive(step), own.size);
      }
    });
  }

  void copy_states(bool out) const {
    for_buffers(Kind::state, [&](const Buffer& buffer, const Block& home) {
      const Range own = own_part(buffer.width);
      const Rows inner = home.from_unit(own.begin);
      const Rows outer = rows_of(block_of(out ? buffer.result : buffer.source).from_unit(own.begin));
      kernels_.lane->copy(out ? outer : inner, out ? inner : outer, rows_, own.size);
    });
    barrier_.meet();
  }

  void run_chunk(int64_t first_step, int64_t tokens) {
    program_.for_runs([&](int first, int end) {
      const bool hoisted = program_.stages[first].hoisted;
      for (int64_t step = first_step, token = 0; token < tokens; ++step) {
        const int64_t rows = hoisted ? tokens : alive(step);
        if (rows == 0) continue;
        enter_step(step, token);
        for (int index = first; index < end; ++index) {
          run_stage(index, rows, step & 1);
          barrier_.meet();
        }
        token += rows;
      }
    });
  }

  void enter_step(int64_t step, int64_t token_of_chunk) {
    const int64_t t = time(step), first_row = index_ ? 0 : first_rank_;
    for (const int index : moving_) {
      const Block& home = homes_[index];
      const int64_t row = program_.buffers[index].kind == Kind::chunk ? token_of_chunk : first_row;
      now_[index].data = home.data + row * home.row_stride + t * home.gate_stride;
    }
    steps_left_ = program_.steps - 1 - step;
  }

  // The sequences' rows at the next step, for the step's first product to fetch.
  const Lookahead* take_lookahead(int64_t alive) {
    if (std::exchange(steps_left_, 0) == 0 || plan_.unit_slices > 1 || index_) return nullptr;
    lookahead_.count = 0;
    for (const int index : moving_) {
      if (lookahead_.count == int(std::size(lookahead_.spans))) break;
      const Block& rows = now_[index];
      const int64_t row_bytes = program_.buffers[index].width * size_;
      if (rows.gate_stride == 0 || rows.row_stride != row_bytes || row_bytes < 64) continue;
      const char* next = rows.data + (program_.reverse ? -rows.gate_stride : rows.gate_stride);
      lookahead_.spans[lookahead_.count++] = {next, alive * row_bytes};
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
      kernels_.lane->interpret({stage, now_, registers_, rows, own.begin, own.size, index_});
    } else if (stage.work == Work::total) {
      kernels_.lane->sum_rows(at(stage.to).from_row(own.begin), at(stage.a).from_row(own.begin), own.size,
                              stage.width);
    } else if (stage.work == Work::product) {
      matrix.multiply({.c = at(stage.to).from_unit(own.begin),
                       .a = at(stage.a),
                       .rows = rows,
                       .bias = stage.bias ? at(stage.bias).from_unit(own.begin).data : nullptr,
                       .backwards = backwards && !stage.hoisted,
                       .lookahead = stage.hoisted ? nullptr : take_lookahead(rows)});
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
  const TokenOrder& order_;
  const Plan& plan_;
  const Kernels kernels_;
  const int64_t size_;
  const Seat seat_;
  const Barrier barrier_;
  Block *const homes_, *const now_;  // for each buffer: its first row of all, and at this step
  std::span<int> moving_;            // the buffers for which those differ
  Matrix* const matrices_;           // for each stage
  char* const registers_;
  int64_t* const index_;  // the caller's row for each of the block's, unless they are in order
  int64_t first_rank_ = 0, rows_ = 0, steps_left_ = 0;
  Lookahead lookahead_;
};

}  // namespace

void run_program(const Program& program, int pool_size) {
  const ScopedArena scope;
  Arena& arena = scope;
  const TokenOrder order(sequence_of(program, arena), arena);
  for (Threads threads{pool_size};;) {
    const Plan plan = make_plan(workload_of(program, order), threads);
    const int count = plan.threads();
    ProgramWorker* workers = arena.allocate<ProgramWorker>(count);
    for (int thread = 0; thread < count; ++thread) {
      const int slice = Seat(plan, thread).slice;
      new (workers + thread)
          ProgramWorker(program, order, plan, arena, thread, slice ? workers + thread - slice : nullptr);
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
