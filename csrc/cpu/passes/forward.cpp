#include "cpu/passes/forward.h"

namespace fused_rnn::cpu {

ForwardWorker::ForwardWorker(const Job& job, Arena& arena, int thread, const ForwardWorker* leader)
    : Worker(job, arena, thread, leader) {
  const int64_t hidden = spec_.hidden_size, units = units_.size;
  const int64_t tokens = capacity(job.plan.chunk_steps);
  const auto matrix = [&](Weight which, int64_t depth, int64_t gates, int64_t columns) {
    const int64_t runs = slices_ == 1 ? 1 : gates;  // whole gates are adjacent
    const int64_t rows = which == kWeightIh ? tokens : job.plan.block_rows;
    return weight_matrix(arena, which, Pass::forward, {depth, gates * columns, runs, rows}, rows);
  };
  input_weights_ = matrix(kWeightIh, spec_.input_size, traits_.gates, units);
  recurrent_weights_ = matrix(kWeightHh, spec_.output_size, traits_.first_gates, units);

  // Dot products read x in whole vectors, again and again, and those should not straddle cache lines.
  const bool straddles = job.plan.input.packing == Packing::none && spec_.input_size % products_.lanes != 0 &&
                         traits_.gates * units > kFewColumns;
  if (spec_.dtype == operand_ && layer_.input.unit_stride == 1 && !straddles &&
      spec_.input_size % products_.per_word == 0) {
    x_rows_ = arena.allocate<const char*>(tokens + kMostTileRows);
  } else {
    x_ = arena.rows(tokens, 1, spec_.input_size, operand_);
  }
  a_ = arena.rows(tokens, traits_.gates, units, real_);
  e_ = real_rows(arena, traits_.first_gates, units);
  for_states([&](int s, Range own) {
    states_[s] = real_rows(arena, 1, own.size);
    fresh_[s] = layer_.zoneout > 0 ? real_rows(arena, 1, own.size) : states_[s];
  });
  stage_ = {.a = a_, .e = e_, .h = states_[kH], .c = states_[kC], .next_h = fresh_[kH], .next_c = fresh_[kC]};
  h_exchange_ = make_exchange(arena, spec_.output_size, leader ? &leader->h_exchange_ : nullptr);

  if (traits_.link != Link::none) {
    stage_.kept = real_rows(arena, traits_.kept, units);
    stage_.link = real_rows(arena, 1, units);
  }
  if (traits_.link == Link::product) {
    link_weights_ = matrix(kWeightHh, hidden, 1, units);
    linked_ = real_rows(arena, 1, units);
    link_exchange_ = make_exchange(arena, hidden, leader ? &leader->link_exchange_ : nullptr);
  }
  if (spec_.projection) {
    projection_weights_ = matrix(kWeightHr, hidden, 1, outputs_.size);
    stage_.next_h = real_rows(arena, 1, units);
    projection_exchange_ = make_exchange(arena, hidden, leader ? &leader->projection_exchange_ : nullptr);
  }
}

ForwardWorker::Exchange ForwardWorker::make_exchange(Arena& arena, int64_t width,
                                                     const Exchange* shared) const {
  if (shared) return *shared;
  const Block half = arena.rows(job_.plan.block_rows, 1, width, operand_);
  return {{half, slices_ == 1 ? half : arena.rows(job_.plan.block_rows, 1, width, operand_)}};
}

// The result is whole once the barrier has been waited for.
inline Block ForwardWorker::publish(Exchange& exchange, const Block& values, Range range, const Rows& mask,
                                    int64_t rows) const {
  if (slices_ == 1 && operand_ == real_ && !mask) return values;
  const Block& whole = exchange.halves[exchange.turn ^= 1];
  copy_masked(whole.from_unit(range.begin), values, mask, rows, range.size);
  barrier_.arrive();
  return whole;
}

void ForwardWorker::bind(int direction) {
  if (direction_ == &layer_.directions[direction]) return;
  enter_direction(direction);
  stage_.peephole = vectors_[kPeephole];
  bind_matrix(input_weights_, kWeightIh, {0, traits_.gates, units_.begin, units_.size});
  bind_matrix(recurrent_weights_, kWeightHh, {0, traits_.first_gates, units_.begin, units_.size});
  if (traits_.link == Link::product)
    bind_matrix(link_weights_, kWeightHh, {traits_.first_gates, 1, units_.begin, units_.size});
  if (spec_.projection) bind_matrix(projection_weights_, kWeightHr, {0, 1, outputs_.begin, outputs_.size});
}

void ForwardWorker::bind_matrix(Matrix& matrix, Weight which, const GateRange& range) const {
  if (const PackedMatrix* packed = direction_->packed[which]) return matrix.bind(*packed, range);
  matrix.bind(weight_from(which, range.first_gate * spec_.hidden_size + range.first_unit, 0));
}

void ForwardWorker::run() {
  for (int direction = seat_.direction_team; direction < spec_.directions;
       direction += job_.plan.direction_teams) {
    bind(direction);
    for_blocks([&] { run_block(0, sequence_.steps); });
  }
}

void ForwardWorker::run_window(int64_t begin, int64_t end) {
  bind(0);
  enter_block(0);
  run_block(begin, end);
}

void ForwardWorker::run_block(int64_t begin, int64_t end) {
  if (begin == 0) load_initial_states();
  run_steps(begin, end, {});
  if (end < sequence_.steps) return;
  apply_last_resets(states_);
  for_states(
      [&](int s, Range own) { copy(rows_of(direction_->final[s], own.begin), states_[s], rows_, own.size); });
}

void ForwardWorker::load_initial_states() const {
  for_states([&](int s, Range own) {
    copy(states_[s], rows_of(direction_->initial[s], own.begin), rows_, own.size);
  });
}

void ForwardWorker::replay(int direction, int64_t first_row, int64_t begin, int64_t end,
                           const Block& records) {
  bind(direction);
  enter_block(first_row);
  if (alive(time(begin)) < rows_) load_initial_states();  // in reverse, those rows have yet to start
  copy_checkpoint(time(begin), true);
  run_steps(begin, end, records);
  barrier_.meet();
}

void ForwardWorker::copy_checkpoint(int64_t t, bool restore) const {
  const Block all{static_cast<char*>(direction_->saved), checkpoint_width(spec_, traits_) * size_of(real_), 0,
                  real_};
  const int64_t first_row =
      checkpoint_row(t, sequence_.batch, [&](int64_t time) { return job_.order.tokens_before(time); });
  for_states([&](int s, Range own) {
    const Block kept = by_rank(all.from_row(first_row)).from_unit(s * spec_.output_size + own.begin);
    copy(restore ? states_[s] : kept, restore ? kept : states_[s], alive(t), own.size);
  });
}

void ForwardWorker::run_steps(int64_t begin, int64_t end, const Block& replayed) {
  h_mask_ = rows_of(direction_->dropout_mask, outputs_.begin);
  output_ = timeline_of(direction_->output, outputs_.begin);
  const bool keeps_history = bool(direction_->history[kH]);
  const bool saves_checkpoints = layer_.saving == Saving::checkpoints && !replayed;
  for (int64_t step = begin, done = 0; step < end;) {
    const int64_t chunk_end = hoist_chunk(step, end);
    for (int64_t token = 0; step < chunk_end; ++step) {
      const int64_t t = time(step), rows = alive(t);
      if (saves_checkpoints && step % kCheckpointSteps == 0) copy_checkpoint(t, false);
      const Block records = layer_.saving == Saving::records ? saved_records(t) : replayed.from_row(done);
      if (rows > 0) advance(step, rows, a_.from_row(token), records);
      if (output_) write_step(output_.at(t), states_[kH], rows, outputs_.size);
      if (keeps_history) {
        for_states([&](int s, Range own) {
          write_step(timeline_of(direction_->history[s], own.begin).at(t), states_[s], rows, own.size);
        });
      }
      token += rows, done += rows;
    }
  }
}

// Computes W_ih x for the steps from `begin` on, and returns where it stopped. Once rows have ended, more
// steps fit.
int64_t ForwardWorker::hoist_chunk(int64_t begin, int64_t limit) {
  const int64_t stride = job_.plan.chunk_steps;

  int64_t end = begin, tokens = 0;
  do {
    for (const int64_t stop = std::min(end + stride, limit); end < stop; ++end) {
      const int64_t t = time(end), rows = alive(t);
      const Rows x = input_at(t);
      for (int64_t row = 0; x_rows_ && row < rows; ++row) x_rows_[tokens + row] = x.at(row);
      if (x_) copy(x_.from_row(tokens), x, rows, spec_.input_size);
      tokens += rows;
    }
  } while (end < limit && tokens + tokens_in(end, std::min(end + stride, limit)) <= room(stride));
  const bool distant = x_rows_ && job_.plan.prefetch && !job_.plan.input.integers;
  if (distant) list_next_rows(end, x_rows_ + tokens);
  input_weights_.multiply({.c = a_,
                           .a = x_,
                           .rows = tokens,
                           .bias = product_bias(kBiasIh),
                           .a_rows = x_rows_,
                           .a_is_distant = distant});
  return end;
}

// A tile's worth of input rows from `step` on, for prefetching. Past the end, any address will do.
void ForwardWorker::list_next_rows(int64_t step, const char** list) const {
  const char** const end = list + kMostTileRows;
  for (const int64_t stop = std::min(step + kMostTileRows, sequence_.steps); step < stop && list < end;
       ++step) {
    const Rows x = input_.at(time(step));
    for (int64_t row = 0; row < alive(time(step)) && list < end; ++row) *list++ = x.at(row);
  }
  std::fill(list, end, a_.data);
}

// With layer norm the biases are added after it.
const char* ForwardWorker::product_bias(Weight which, int gate) const {
  return spec_.layer_norm ? nullptr : vectors_[which].from_gate(gate).data;
}

// The records that this step will write, and the input that the next chunk will copy or round.
const Lookahead* ForwardWorker::look_ahead(int64_t step, int64_t rows) {
  const int64_t later = step + job_.plan.chunk_steps;
  lookahead_.count = 0;
  look_at_records(lookahead_, time(step));
  if ((x_ || job_.plan.input.integers) && later < sequence_.steps)
    look_at(lookahead_, input_.at(time(later)), alive(time(later)), spec_.input_size);
  return &lookahead_;
}

// A neighbouring thread's prefetchers will have taken some of these lines, the records' first ones above all.
void ForwardWorker::claim_results(int64_t t, int64_t rows, const Block& records) const {
  constexpr int64_t kContestedReals = 512;
  if (output_) lanes_.claim(output_.at(t), rows, outputs_.size);
  if (records && slices_ == 1) lanes_.claim(records, 1, std::min(rows * job_.record.size, kContestedReals));
}

void ForwardWorker::advance(int64_t step, int64_t rows, const Block& a, const Block& records) {
  const RecordLayout& record = job_.record;
  const int64_t t = time(step), units = units_.size;
  const bool backwards = step & 1;
  if (sequence_.reset) apply_resets(t, rows, states_);
  const Block whole_h = publish(h_exchange_, states_[kH], outputs_, h_mask_, rows);
  const Lookahead* lookahead = looks_ahead(rows) ? look_ahead(step, rows) : nullptr;
  if (job_.plan.prefetch || job_.plan.threads() > 1) claim_results(t, rows, records);
  barrier_.wait();
  if (step == 0 && !direction_->initial[kH]) {
    const Block bias = spec_.layer_norm ? Block{} : vectors_[kBiasHh];
    copy(e_, bias, rows, traits_.first_gates * units);
  } else {
    recurrent_weights_.multiply({.c = e_,
                                 .a = whole_h,
                                 .rows = rows,
                                 .bias = product_bias(kBiasHh),
                                 .backwards = backwards,
                                 .lookahead = lookahead});
  }
  if (records) {
    for_states([&](int s, Range own) {
      copy(records.from_unit(record.states[s] + own.begin), states_[s], rows, own.size);
    });
  }

  if (spec_.layer_norm) {
    if (records && seat_.slice == 0)
      copy(records.from_unit(record.scales), {}, rows, record.size - record.scales);
    const Norm norms[] = {norm_of(kNormA, rows, a, records), norm_of(kNormE, rows, e_, records)};
    for (const Norm& norm : norms) lanes_.measure(norm);
    barrier_.meet();
    for (const Norm& norm : norms) lanes_.normalize(norm);
  }

  stage_.a.data = a.data;  // the strides are a_'s
  if (records) {
    stage_.kept = field(records, record.kept);
    if (traits_.link == Link::product) stage_.link = field(records, record.link);
    if (spec_.projection) stage_.next_h = field(records, record.unprojected);
  }
  job_.stages.first(stage_, rows, units);
  if (traits_.link != Link::none) run_second_stage(rows, records, backwards);

  if (spec_.projection) {
    const Block whole = publish(projection_exchange_, stage_.next_h, units_, {}, rows);
    barrier_.wait();
    projection_weights_.multiply({.c = fresh_[kH], .a = whole, .rows = rows, .backwards = backwards});
  }
  if (layer_.zoneout > 0)
    for_states([&](int s, Range) { lanes_.zoneout(zoneout_of(t, rows, s, states_[s], fresh_[s])); });
}

void ForwardWorker::run_second_stage(int64_t rows, const Block& records, bool backwards) {
  Stage stage = stage_;
  if (traits_.link == Link::product) {
    const Block whole = publish(link_exchange_, stage.link, units_, h_mask_, rows);
    const char* bias = product_bias(kBiasHh, traits_.first_gates);
    barrier_.wait();
    link_weights_.multiply({.c = linked_, .a = whole, .rows = rows, .bias = bias, .backwards = backwards});
    stage.link = linked_;
  } else {
    const Norm norm = norm_of(kNormLink, rows, stage.link, records);
    lanes_.measure(norm);
    barrier_.meet();
    lanes_.normalize(norm);
  }
  job_.stages.second(stage, rows, units_.size);
}

}  // namespace fused_rnn::cpu
