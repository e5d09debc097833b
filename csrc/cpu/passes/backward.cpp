#include "cpu/passes/backward.h"

namespace fused_rnn::cpu {

BackwardWorker::BackwardWorker(const Job& job, Arena& arena, int thread, const BackwardWorker* leader,
                               const LayerGradients& gradients, const Targets* targets)
    : Worker(job, arena, thread, leader),
      gradients_(gradients),
      team_targets_(targets + seat_.row_team * spec_.directions),
      replay_steps_(std::max(job.plan.chunk_steps, kCheckpointSteps)) {
  const int64_t hidden = spec_.hidden_size, units = units_.size, outputs = outputs_.size;
  const auto weights = [&](Weight which, int64_t depth, int64_t columns) {
    return weight_matrix(arena, which, Pass::backward, {depth, columns, 1, job.plan.block_rows},
                         job.plan.block_rows);
  };
  // With a row to spare, since a transposed gradient reads them in whole vectors.
  const auto shared_chunk = [&](Block BackwardWorker::* buffer, int64_t gates, int64_t width) {
    this->*buffer =
        leader ? leader->*buffer : arena.rows(capacity(job.plan.chunk_steps) + 1, gates, width, operand_);
  };

  recurrent_weights_ = weights(kWeightHh, traits_.first_gates * hidden, outputs);
  for_states([&](int s, Range own) {
    d_states_[s] = real_rows(arena, 1, own.size);
    if (layer_.zoneout > 0) d_zoned_[s] = real_rows(arena, 1, own.size);
  });
  shared_chunk(&BackwardWorker::d_a_, traits_.gates, hidden);
  d_e_ = d_a_;
  if (traits_.separate_e || spec_.layer_norm) shared_chunk(&BackwardWorker::d_e_, traits_.gates, hidden);
  if (operand_ != real_ || spec_.layer_norm) {
    own_d_a_ = real_rows(arena, traits_.gates, units);
    own_d_e_ = real_rows(arena, traits_.gates, units);
  }
  if (traits_.link != Link::none) d_link_ = real_rows(arena, 1, units);
  if (traits_.link == Link::product) link_weights_ = weights(kWeightHh, hidden, units);
  if (spec_.projection) {
    projection_weights_ = weights(kWeightHr, spec_.output_size, units);
    d_unprojected_ = real_rows(arena, 1, units);
    shared_chunk(&BackwardWorker::d_projected_, 1, spec_.output_size);
  }
  if (layer_.directions[0].dropout_mask) d_masked_ = real_rows(arena, 1, outputs);
  if (layer_.saving == Saving::checkpoints) {
    replayer_ = new (arena.allocate<ForwardWorker>(1))
        ForwardWorker(job, arena, thread, leader ? leader->replayer_ : nullptr);
    replayed_ =
        leader ? leader->replayed_
               : records_from(arena.allocate(capacity(replay_steps_) * job.record.size * size_of(real_)), 0);
  }
  allocate_chunk_buffers(arena);
  adjoint_ = {.h = d_states_[kH],
              .c = d_states_[kC],
              .peephole = sums_[kPeephole],
              .link = d_link_,
              .next_h = spec_.projection ? d_unprojected_ : d_states_[kH],
              .next_c = d_states_[kC],
              .a_sum = sums_[kBiasIh],
              .e_sum = sums_[kBiasHh]};
}

void BackwardWorker::bind(int direction) {
  enter_direction(direction);
  given_ = &gradients_.directions[direction];
  targets_ = &team_targets_[direction];
  stage_.peephole = vectors_[kPeephole];
  recurrent_weights_.bind(weight_from(kWeightHh, 0, outputs_.begin));
  input_weights_.bind(weight_from(kWeightIh, 0, inputs_.begin));
  if (traits_.link == Link::product)
    link_weights_.bind(weight_from(kWeightHh, traits_.first_gates * spec_.hidden_size, outputs_.begin));
  if (spec_.projection) projection_weights_.bind(weight_from(kWeightHr, 0, units_.begin));
}

void BackwardWorker::run() {
  for (int direction = seat_.direction_team; direction < spec_.directions;
       direction += job_.plan.direction_teams) {
    bind(direction);
    for_blocks([&] { run_block(); });
  }
}

void BackwardWorker::run_block() {
  if (first_row_ == 0 || gradients_.by_row) first_chunk_ = true, clear_sums();
  h_mask_ = rows_of(direction_->dropout_mask, outputs_.begin);
  d_input_ = timeline_of(targets_->input, inputs_.begin);
  d_output_ = timeline_of(given_->output, outputs_.begin);
  for_states([&](int s, Range own) {
    d_history_[s] = timeline_of(given_->history[s], own.begin);
    copy(d_states_[s], rows_of(given_->final[s], own.begin), rows_, own.size);
  });
  apply_last_resets(d_states_);
  for (int64_t step = sequence_.steps; step > 0;) {
    const Chunk segment = replayer_ ? chunk_before(step, 0, replay_steps_) : Chunk{0, step};
    if (replayer_) replayer_->replay(reverse_, first_row_, segment.begin, segment.end, replayed_);
    for (int64_t replayed = segment.tokens; step > segment.begin;) {
      Chunk chunk = chunk_before(step, segment.begin, job_.plan.chunk_steps);
      chunk.first_record = replayed -= chunk.tokens;
      for (int64_t token = chunk.tokens; step > chunk.begin;) {
        const int64_t t = time(--step), rows = alive(t);
        token -= rows;
        if (rows > 0) retreat(step, rows, token, records_at(t, chunk.first_record + token));
      }
      finish_chunk(chunk);
      barrier_.meet();
    }
  }
  for_states(
      [&](int s, Range own) { copy(rows_of(given_->initial[s], own.begin), d_states_[s], rows_, own.size); });
}

// Starts at a multiple of `stride`. Where rows have ended, several strides fit.
BackwardWorker::Chunk BackwardWorker::chunk_before(int64_t end, int64_t floor, int64_t stride) const {
  Chunk chunk{(end - 1) / stride * stride, end};
  chunk.tokens = tokens_in(chunk.begin, end);
  while (chunk.begin > floor) {
    const int64_t more = tokens_in(chunk.begin - stride, chunk.begin);
    if (chunk.tokens + more > room(stride)) break;
    chunk.begin -= stride, chunk.tokens += more;
  }
  return chunk;
}

Block BackwardWorker::records_at(int64_t t, int64_t replayed_token) const {
  return replayer_ ? replayed_.from_row(replayed_token) : saved_records(t);
}

// Takes the states' adjoints from after the step to before it, and leaves the gates' adjoints at `token`.
void BackwardWorker::retreat(int64_t step, int64_t rows, int64_t token, const Block& records) {
  const RecordLayout& record = job_.record;
  const int64_t t = time(step), outputs = outputs_.size;
  if (d_output_) add(d_states_[kH], d_output_.at(t), rows, outputs);
  for_states([&](int s, Range own) {
    if (d_history_[s]) add(d_states_[s], d_history_[s].at(t), rows, own.size);
    if (d_zoned_[s]) lanes_.zoneout_backward(zoneout_of(t, rows, s, d_states_[s], d_zoned_[s]));
  });
  if (spec_.projection) {
    const Block whole = d_projected_.from_row(token);
    copy(whole.from_unit(outputs_.begin), d_states_[kH], rows, outputs);
    barrier_.meet();
    projection_weights_.multiply(
        {.c = d_unprojected_, .a = whole, .rows = rows, .backwards = bool(step & 1)});
  }

  Stage &u = stage_, &d = adjoint_;
  u.h = field(records, record.states[kH]), u.c = field(records, record.states[kC]),
  u.kept = field(records, record.kept);
  d.a = own_d_a_ ? own_d_a_ : d_a_.from_row(token).from_unit(units_.begin);
  d.e = own_d_e_ ? own_d_e_ : d_e_.from_row(token).from_unit(units_.begin);
  if (traits_.link != Link::none) retreat_second_stage(u, d, rows, token, records);
  retreat_first_stage(u, d, rows);
  if (own_d_a_) publish_gates(d, rows, token, records);
  barrier_.meet();

  if (step > 0 || given_->initial[kH]) retreat_through_recurrence(step, rows, token);
  if (layer_.zoneout > 0)
    for_states([&](int s, Range own) { add(d_states_[s], d_zoned_[s], rows, own.size); });
  if (sequence_.reset) apply_resets(t, rows, d_states_);
}

// The kernel sums over all the rows that it is given.
void BackwardWorker::retreat_first_stage(const Stage& u, const Stage& d, int64_t rows) const {
  if (!gradients_.by_row) return job_.stages.first_backward(u, d, rows, units_.size);
  for (int64_t row = 0; row < rows; ++row)
    job_.stages.first_backward(u.from_row(row), d.from_row(row), 1, units_.size);
}

void BackwardWorker::retreat_second_stage(const Stage& u, Stage& d, int64_t rows, int64_t token,
                                          const Block& records) {
  if (traits_.link == Link::normalize) {
    job_.stages.second_backward(u, d, rows, units_.size);
    Norm norm = norm_of(kNormLink, rows, d_link_, records);
    norm.gain_sum = sums_[kGainC], norm.shift_sum = sums_[kShiftC];
    lanes_.measure_backward(norm);
    barrier_.meet();
    lanes_.normalize_backward(norm);
    return;
  }
  // d.linked is the last gate's adjoint.
  const int gate = traits_.first_gates;
  d.link = d.a.from_gate(gate);
  job_.stages.second_backward(u, d, rows, units_.size);
  if (own_d_a_) publish_gates(d_a_.from_row(token), d.a, gate, gate + 1, rows);
  barrier_.meet();
  link_weights_.multiply({.c = d_link_, .a = d_a_.from_row(token).from_gate(gate), .rows = rows});
  if (h_mask_) copy_masked(d_link_, d_link_, h_mask_, rows, units_.size);
  d.link = d_link_;
}

void BackwardWorker::publish_gates(const Stage& d, int64_t rows, int64_t token, const Block& records) {
  const Block whole_a = d_a_.from_row(token), whole_e = d_e_.from_row(token);
  if (spec_.layer_norm) {
    // e goes first: where the cell writes only d.a, normalising that in place would lose it.
    Norm norms[] = {norm_of(kNormE, rows, traits_.separate_e ? d.e : d.a, records),
                    norm_of(kNormA, rows, d.a, records)};
    norms[0].gain_sum = sums_[kGainHh], norms[1].gain_sum = sums_[kGainIh];
    const bool direct = operand_ == real_;
    norms[0].y = direct ? whole_e.from_unit(units_.begin) : d.e;
    norms[1].y = direct ? whole_a.from_unit(units_.begin) : d.a;
    for (const Norm& norm : norms) lanes_.measure_backward(norm);
    barrier_.meet();
    for (const Norm& norm : norms) lanes_.normalize_backward(norm);
    if (direct) return;
  }
  publish_gates(whole_a, d.a, 0, traits_.first_gates, rows);
  if (whole_e.data != whole_a.data) publish_gates(whole_e, d.e, 0, traits_.first_gates, rows);
}

void BackwardWorker::publish_gates(const Block& chunk, const Block& own, int begin, int end,
                                   int64_t rows) const {
  for (int gate = begin; gate < end; ++gate) {
    copy(chunk.from_gate(gate).from_unit(units_.begin), own.from_gate(gate), rows, units_.size);
  }
}

// What the step before this one will read, and what the chunk's products will touch of this one.
const Lookahead* BackwardWorker::look_ahead(int64_t step, int64_t rows) {
  lookahead_.count = 0;
  if (step > 0) {
    look_at_records(lookahead_, time(step - 1));
    look_at(lookahead_, d_output_.at(time(step - 1)), alive(time(step - 1)), outputs_.size);
  }
  look_at(lookahead_, input_.at(time(step)), rows, spec_.input_size);
  look_at(lookahead_, d_input_.at(time(step)), rows, inputs_.size);
  return &lookahead_;
}

void BackwardWorker::retreat_through_recurrence(int64_t step, int64_t rows, int64_t token) {
  recurrent_weights_.multiply({.c = h_mask_ ? d_masked_ : d_states_[kH],
                               .a = d_e_.from_row(token),
                               .rows = rows,
                               .accumulate = traits_.reads_h && !h_mask_,
                               .backwards = bool(step & 1),
                               .lookahead = looks_ahead(rows) ? look_ahead(step, rows) : nullptr});
  if (h_mask_) lanes_.combine(d_states_[kH], d_masked_, h_mask_, traits_.reads_h, rows, outputs_.size);
}

}  // namespace fused_rnn::cpu
