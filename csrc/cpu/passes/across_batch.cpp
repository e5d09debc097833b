#include "cpu/passes/across_batch.h"

namespace fused_rnn::cpu {

AcrossBatchWorker::AcrossBatchWorker(const Job& job, Arena& arena, int thread, const AcrossBatchWorker*,
                                     const LayerGradients* gradients, const BackwardWorker::Targets* targets)
    : Worker(job, arena, thread, nullptr),
      hidden_(spec_.hidden_size),
      gate_rows_(traits_.gates * hidden_),
      sides_{{kWeightIh, kBiasIh, spec_.input_size, 0, 0, spec_.input_size},
             {kWeightHh, kBiasHh, hidden_, spec_.input_size, 1, 0}},
      gradients_(gradients),
      team_targets_(targets ? targets + seat_.row_team * spec_.directions : nullptr) {
  const int64_t tokens = capacity(gradients ? job.plan.chunk_steps : 1);
  // Products read whole vectors, and a step's tokens need not start one.
  const auto buffer = [&](int64_t rows, int64_t columns) {
    Block block = arena.rows(rows, 1, round_up(columns, products_.lanes) + products_.lanes, real_);
    copy(block, {}, rows, block.row_stride / size_of(real_));
    block.gate_stride = hidden_ * block.row_stride;
    return block;
  };
  operands_ = buffer(spec_.input_size + 1 + job.record.size, tokens);
  char* ones = operands_.at(spec_.input_size);
  real_ == DType::float32 ? void(std::fill_n(reinterpret_cast<float*>(ones), tokens, 1))
                          : void(std::fill_n(reinterpret_cast<double*>(ones), tokens, 1));
  for (Side& side : sides_) {
    const bool shares_adjoint = gradients && &side != sides_ && !traits_.separate_e;
    side.weights = buffer(gate_rows_, side.width + 1);
    side.gates = shares_adjoint ? sides_[0].gates : buffer(gate_rows_, tokens);
    side.right = Matrix(arena, products_, Matrix::Layout::cached_across_depth, {1, 1}, real_, Packing::none);
    if (!gradients) continue;
    side.sums = buffer(gate_rows_, side.width + 1);
    side.gradient = buffer(gate_rows_, side.width + 1);
  }
  if (!gradients) return;
  for_states([&](int s, Range) { d_states_[s] = buffer(hidden_, job.plan.block_rows); });
  moved_ = buffer(std::max(hidden_, spec_.input_size), job.plan.block_rows);
  ignored_sums_ = buffer(traits_.gates, job.plan.block_rows);
  ignored_sums_.gate_stride = ignored_sums_.row_stride;
}

void AcrossBatchWorker::run() {
  for (int direction = seat_.direction_team; direction < spec_.directions;
       direction += job_.plan.direction_teams) {
    enter_direction(direction);
    for (Side& side : sides_) load_weights(side);
    if (!gradients_) {
      for_blocks([&] { forward_block(); });
      continue;
    }
    given_ = &gradients_->directions[direction], targets_ = &team_targets_[direction], first_chunk_ = true;
    for (const Side& side : sides_) copy(side.sums, {}, gate_rows_, side.width + 1);
    for_blocks([&] { backward_block(); });
    for (const Side& side : sides_) store_gradients(side);
  }
}

void AcrossBatchWorker::load_weights(Side& side) const {
  const auto rows = [&](const View& view, int64_t row_stride) {
    return Rows({static_cast<char*>(view.data), row_stride * size_of(real_), 0, real_}, nullptr,
                view.unit_stride);
  };
  const View& matrix = direction_->weights[side.matrix];
  copy(side.weights.from_unit(side.first_column), rows(matrix, matrix.row_stride), gate_rows_, side.width);
  copy(side.weights.from_unit(side.bias_column), rows(direction_->weights[side.bias], 1), gate_rows_, 1);
}

// From the block's rows in a caller's tensor, which may be absent, to a transposed buffer.
void AcrossBatchWorker::load(const Block& to, const Rows& from, int64_t units) const {
  const Block& block = from.block;
  if (from && from.unit_stride == 1 && block.dtype == real_) return lanes_.transpose(to, block, units, rows_);
  const int64_t size = size_of(block.dtype);
  copy(to, Rows({block.data, from.unit_stride * size, 0, block.dtype}, nullptr, block.row_stride / size),
       units, rows_);
}

void AcrossBatchWorker::store(const Rows& to, const Block& from, int64_t units) const {
  if (!to) return;
  if (to.block.dtype == real_) return lanes_.transpose(to.block, from, rows_, units);
  copy(to, Rows({from.data, size_of(real_), 0, real_}, nullptr, from.row_stride / size_of(real_)), rows_,
       units);
}

Stage AcrossBatchWorker::stage_at(const Block& operands) const {
  const RecordLayout& record = job_.record;
  const Block fields = operands.from_row(spec_.input_size + 1);
  const Block h = fields.from_row(record.states[kH]), c = fields.from_row(record.states[kC]);
  return {.a = sides_[0].gates,
          .e = sides_[1].gates,
          .h = h,
          .c = c,
          .kept = layer_.saving == Saving::records ? fields.from_row(record.kept) : Block{},
          .next_h = h,
          .next_c = c};
}

// Starts to fetch what a transposition is about to touch, in an order that the hardware cannot foresee.
void AcrossBatchWorker::claim(const Rows& rows, int64_t units) const {
  if (rows && rows.block.row_stride == units * size_of(real_)) lanes_.claim(rows, 1, rows_ * units);
}

void AcrossBatchWorker::forward_block() {
  const Stage stage = stage_at(operands_);
  const Block states[] = {stage.h, stage.c};
  const int64_t state_rows = job_.record.kept;
  for_states([&](int s, Range) { load(states[s], rows_of(direction_->initial[s], 0), hidden_); });
  for (Side& side : sides_) side.right.bind(operands_.from_row(side.first_operand), {side.width + 1, rows_});
  const Timeline output = timeline_of(direction_->output, 0);
  for (int64_t step = 0; step < sequence_.steps; ++step) {
    const int64_t t = time(step);
    load(operands_, input_at(t), spec_.input_size);
    if (job_.plan.prefetch || job_.plan.threads() > 1) {
      claim(output.at(t), hidden_);
      if (stage.kept) claim(saved_records(t), job_.record.size);
    }
    for (Side& side : sides_) side.right.multiply({.c = side.gates, .a = side.weights, .rows = gate_rows_});
    if (stage.kept) store(saved_records(t), stage.h, state_rows);
    job_.stages.first(stage, hidden_, rows_);
    if (stage.kept) store(saved_records(t).from_unit(state_rows), stage.kept, job_.record.size - state_rows);
    store(output.at(t), stage.h, hidden_);
    for_states(
        [&](int s, Range) { store(timeline_of(direction_->history[s], 0).at(t), states[s], hidden_); });
  }
  for_states([&](int s, Range) { store(rows_of(direction_->final[s], 0), states[s], hidden_); });
}

void AcrossBatchWorker::backward_block() {
  for_states([&](int s, Range) { load(d_states_[s], rows_of(given_->final[s], 0), hidden_); });
  int64_t tokens = 0;
  for (int64_t step = sequence_.steps - 1; step >= 0; --step) {
    retreat(step, tokens);
    tokens += rows_;
    if (step == 0 || tokens + rows_ > capacity(job_.plan.chunk_steps))
      add_gradients(std::exchange(tokens, 0));
  }
  for_states([&](int s, Range) { store(rows_of(given_->initial[s], 0), d_states_[s], hidden_); });
}

// Leaves the step's operands and the gates' adjoints at `token`.
void AcrossBatchWorker::retreat(int64_t step, int64_t token) {
  const int64_t t = time(step);
  const auto add_given = [&](int state, const View& view) {
    if (!view) return;
    load(moved_, timeline_of(view, 0).at(t), hidden_);
    add(d_states_[state], moved_, hidden_, rows_);
  };
  add_given(kH, given_->output);
  for_states([&](int s, Range) { add_given(s, given_->history[s]); });

  const Block operands = operands_.from_unit(token);
  const Stage u = stage_at(operands), d{.a = sides_[0].gates.from_unit(token),
                                        .e = sides_[1].gates.from_unit(token),
                                        .h = d_states_[kH],
                                        .c = d_states_[kC],
                                        .next_h = d_states_[kH],
                                        .next_c = d_states_[kC],
                                        .a_sum = ignored_sums_,
                                        .e_sum = ignored_sums_};
  load(operands, input_at(t), spec_.input_size);
  load(u.h, saved_records(t), job_.record.size);
  if (job_.plan.prefetch && step > 0) claim(saved_records(time(step - 1)), job_.record.size);
  job_.stages.first_backward(u, d, hidden_, rows_);

  const auto pull_back = [&](Side& side, const Block& result, bool accumulate) {
    side.right.bind(side.gates.from_unit(token), {gate_rows_, rows_});
    side.right.multiply({.c = result,
                         .a = side.weights.from_unit(side.first_column),
                         .rows = side.width,
                         .accumulate = accumulate,
                         .a_transposed = true});
  };
  pull_back(sides_[1], d_states_[kH], traits_.reads_h);
  if (!targets_->input) return;
  const Rows d_input = timeline_of(targets_->input, 0).at(t);
  if (targets_->adds_to_input) load(moved_, d_input, spec_.input_size);
  pull_back(sides_[0], moved_, targets_->adds_to_input);
  store(d_input, moved_, spec_.input_size);
}

void AcrossBatchWorker::add_gradients(int64_t tokens) {
  for (const Side& side : sides_) {
    if (!targets_->weights[side.matrix] && !targets_->weights[side.bias]) continue;
    const int64_t columns = side.width + 1;
    products_.multiply_by_rows({.c = side.sums,
                                .a = side.gates,
                                .rows = gate_rows_,
                                .columns = columns,
                                .depth = tokens,
                                .accumulate = true},
                               operands_.from_row(side.first_operand), 1);
    lanes_.drain(side.gradient, side.sums, first_chunk_, gate_rows_, columns);
  }
  first_chunk_ = false;
}

void AcrossBatchWorker::store_gradients(const Side& side) const {
  const int64_t size = size_of(real_);
  const auto write = [&](Weight which, int64_t column, int64_t width, bool transposed) {
    const Block to{static_cast<char*>(targets_->weights[which]), (transposed ? gate_rows_ : width) * size, 0,
                   real_};
    if (!to) return;
    transposed ? lanes_.transpose(to, side.gradient.from_unit(column), width, gate_rows_)
               : copy(to, side.gradient.from_unit(column), gate_rows_, width);
  };
  write(side.matrix, side.first_column, side.width, gradients_->like_weights && is_transposed(side.matrix));
  write(side.bias, side.bias_column, 1, false);
}

}  // namespace fused_rnn::cpu
