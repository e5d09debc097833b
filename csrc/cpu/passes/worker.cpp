#include "cpu/passes/worker.h"

namespace fused_rnn::cpu {

constexpr int64_t kWindowSteps = 16;

Job::Job(const Layer& layer, const TokenOrder& order, const Plan& plan)
    : layer(layer),
      order(order),
      plan(plan),
      kernels(plan.kernels(layer.spec.dtype)),
      stages(kernels.lane->stages(layer.spec)),
      traits(traits_of(layer.spec)),
      record(record_layout(layer.spec, traits, kCpuRecordInReals)) {}

Rows Scatter::at(const Rows& first, int64_t step_stride, int64_t t) const {
  const int64_t* times = order->true_times(t);
  for (int64_t row = 0; row < rows; ++row)
    offsets[row] = first.index[row] * first.block.row_stride + times[first.index[row]] * step_stride;
  return {{first.block.data, 1, 0, first.block.dtype}, offsets, first.unit_stride};
}

Worker::Worker(const Job& job, Arena& arena, int thread, const Worker* leader)
    : job_(job),
      layer_(job.layer),
      spec_(layer_.spec),
      sequence_(layer_.sequence),
      traits_(job.traits),
      lanes_(*job.kernels.lane),
      products_(*job.kernels.matrix),
      real_(real_of(spec_.dtype)),
      operand_(products_.operand),
      seat_(job.plan, thread),
      slices_(job.plan.unit_slices),
      barrier_(leader ? leader->barrier_.for_member(seat_.slice) : Barrier(arena, slices_)),
      units_(split(spec_.hidden_size, slices_, seat_.slice, kSliceUnits)),
      outputs_(split(spec_.output_size, slices_, seat_.slice, kSliceUnits)) {
  team_first_rank_ = job.order.first_rank_of(seat_.row_team, job.plan.row_teams);
  team_rows_ = job.order.first_rank_of(seat_.row_team + 1, job.plan.row_teams) - team_first_rank_;

  const int64_t rows = job.plan.block_rows;
  if (job.order.true_times(0)) scatter_ = arena.make<Scatter>(&job.order, 0, arena.allocate<int64_t>(rows));
  if (job.order.reordered() || scatter_) index_ = arena.allocate<int64_t>(rows);
  if (!scatter_ && layer_.input.step_stride == 1 && layer_.input.unit_stride > 1 &&
      std::min(sequence_.steps, spec_.input_size) >= 8)
    window_ = arena.rows(rows * kWindowSteps, 1, spec_.input_size, spec_.dtype);
  if (layer_.zoneout > 0) zoneout_keys_ = arena.allocate<uint32_t>(rows);
  if (spec_.layer_norm) {
    const int64_t row_stride = kMomentCount * size_of(real_),
                  slice_stride = round_up(3 * rows * row_stride, 128);
    moments_ =
        leader ? leader->moments_ : Block{arena.allocate(slices_ * slice_stride), row_stride, slice_stride};
  }
  if (size_of(layer_.directions[0].weights[kWeightIh].dtype) > size_of(spec_.dtype))
    rounded_vector_ = arena.rows(1, traits_.gates, units_.size, spec_.dtype).gates_as_rows();
  for (int which = 0; which < kWeightCount; ++which) {
    const View& view = layer_.directions[0].weights[which];
    if (!view || (slices_ == 1 && view.dtype == real_ && !rounded_vector_)) continue;
    const WeightShape shape = weight_shape(spec_, traits_, which);
    if (!shape.is_matrix)
      vector_copies_[which] = arena.rows(1, shape.columns / spec_.hidden_size, units_.size, real_);
  }
}

Block Worker::vector(int which) const {
  const View& view = direction_->weights[which];
  return {static_cast<char*>(view.data), 0, spec_.hidden_size * size_of(view.dtype), view.dtype};
}

Block Worker::weight_from(Weight which, int64_t row, int64_t column) const {
  const View& view = direction_->weights[which];
  const int64_t size = size_of(view.dtype);
  return {static_cast<char*>(view.shifted(row * view.row_stride + column * view.unit_stride).data),
          (is_transposed(which) ? view.unit_stride : view.row_stride) * size,
          spec_.hidden_size * view.row_stride * size, view.dtype};
}

Matrix Worker::weight_matrix(Arena& arena, Weight which, Pass pass, Matrix::Shape shape,
                             int64_t most_rows) const {
  const bool is_forward = pass == Pass::forward;
  const auto layout =
      is_forward == is_transposed(which) ? Matrix::Layout::across_depth : Matrix::Layout::along_depth;
  const Treatment& treatment = treatment_of(which);
  Matrix matrix(arena, products_, layout, shape, spec_.dtype, treatment.packing);
  if (treatment.integers) matrix.use_integers(arena, *treatment.integers, most_rows, is_forward);
  return matrix;
}

void Worker::enter_direction(int index) {
  direction_ = &layer_.directions[index];
  reverse_ = index == 1;
  for (int which = 0; which < kWeightCount; ++which) {
    if (!direction_->weights[which]) continue;
    const Block& own = vector_copies_[which];
    vectors_[which] = own ? own : vector(which);
    vectors_[which].row_stride = 0;
    if (!own) continue;
    const int64_t gates = weight_shape(spec_, traits_, which).columns / spec_.hidden_size;
    const Block given = vector(which).from_unit(units_.begin).gates_as_rows();
    copy(rounded_vector_, given, gates, units_.size);
    copy(own.gates_as_rows(), rounded_vector_ ? rounded_vector_ : given, gates, units_.size);
  }
}

void Worker::enter_block(int64_t first) {
  first_row_ = first;
  rows_ = std::min(job_.plan.block_rows, team_rows_ - first);
  first_rank_ = team_first_rank_ + first;
  for (int64_t row = 0; index_ && row < rows_; ++row) index_[row] = batch_row(row);
  if (scatter_) scatter_->rows = rows_;
  input_ = timeline_of(layer_.input, 0);
  window_begin_ = -1;
}

Rows Worker::transposed_input_at(int64_t t) {
  const int64_t begin = t - t % kWindowSteps;
  if (begin != window_begin_) {
    const Rows first = input_.at(begin);
    const int64_t steps = std::min(kWindowSteps, sequence_.steps - begin);
    for (int64_t row = 0; row < alive(begin); ++row) {
      const Block units{first.at(row), first.unit_stride * size_of(spec_.dtype), 0, spec_.dtype};
      lanes_.transpose(window_.from_row(row * kWindowSteps), units, steps, spec_.input_size);
    }
    window_begin_ = begin;
  }
  return Block{window_.at(t - begin), kWindowSteps * window_.row_stride, 0, spec_.dtype};
}

int64_t Worker::tokens_in(int64_t begin, int64_t end) const {
  if (!job_.order.ragged()) return (end - begin) * rows_;
  int64_t tokens = 0;
  for (int64_t step = begin; step < end; ++step) tokens += alive(time(step));
  return tokens;
}

void Worker::apply_resets(int64_t t, int64_t rows, const Block* states) const {
  if (t + reverse_ == sequence_.steps) return;
  for (int64_t row = 0; row < rows; ++row) {
    // In reverse, the cut lies just before the step that came last, whatever is masked since.
    const int64_t b = batch_row(row), entered = job_.order.true_time(t + reverse_, b) - reverse_;
    if (entered < 0 || !resets_before(sequence_, reverse_, entered, b)) continue;
    for_states([&](int s, Range own) { copy(states[s].from_row(row), {}, 1, own.size); });
  }
}

Zoneout Worker::zoneout_of(int64_t t, int64_t rows, int state, const Block& carried,
                           const Block& fresh) const {
  const int64_t* seed = direction_->zoneout_seed;
  for (int64_t row = 0; seed && row < rows; ++row)
    zoneout_keys_[row] = zoneout_key(*seed, job_.order.true_time(t, batch_row(row)), batch_row(row), state);
  const Range& range = state == kH ? outputs_ : units_;
  return {rows, range.size, range.begin, carried, fresh, seed ? zoneout_keys_ : nullptr, layer_.zoneout};
}

Norm Worker::norm_of(NormIndex index, int64_t rows, const Block& x, const Block& records) const {
  const RecordLayout& record = job_.record;
  const int64_t normals[] = {record.normal_a, record.normal_e, record.link};
  const Weight gains[] = {kGainIh, kGainHh, kGainC}, shifts[] = {kBiasIh, kBiasHh, kShiftC};
  const int64_t gates = index == kNormLink ? 1 : traits_.gates;
  return {.rows = rows,
          .gates = slices_ == 1 ? 1 : gates,  // whole gates are adjacent
          .units = slices_ == 1 ? gates * units_.size : units_.size,
          .slice = seat_.slice,
          .slices = slices_,
          .moments = moments_.from_row(index * job_.plan.block_rows),
          .x = x,
          .y = x,
          .gain = vectors_[gains[index]],
          .shift = vectors_[shifts[index]],
          .normal = field(records, normals[index]),
          .scale = records.from_unit(record.scales + index)};
}

}  // namespace fused_rnn::cpu
