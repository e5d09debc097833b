// Turns a chunk's gate adjoints into the gradients of the input and the weights.
#include "cpu/passes/backward.h"

namespace fused_rnn::cpu {
namespace {

// Rows of a gradient that are summed in the cache, and then narrowed.
constexpr int64_t kStripRows = 24;

}  // namespace

void BackwardWorker::allocate_chunk_buffers(Arena& arena) {
  const int64_t tokens = capacity(job_.plan.chunk_steps), hidden = spec_.hidden_size;
  inputs_ = split(gradients_.input ? spec_.input_size : 0, slices_, seat_.slice, kSliceUnits);
  input_weights_ =
      weight_matrix(arena, kWeightIh, Pass::backward, {traits_.gates * hidden, inputs_.size}, tokens);
  d_x_ = arena.rows(tokens, 1, inputs_.size, real_);

  int64_t widest = std::max(spec_.input_size, hidden);
  operand_rows_ = arena.rows(tokens, 1, widest, operand_);
  if (gradients_.by_row) {
    const int64_t longest = std::min(tokens, sequence_.steps);
    row_tokens_ = arena.allocate<int64_t>(longest);
    row_adjoints_ = arena.rows(longest + 1, traits_.gates, hidden, operand_);
    row_operand_ = arena.rows(longest, 1, widest, operand_);
  }
  if (gradients_.like_weights && (is_transposed(kWeightIh) || is_transposed(kWeightHh)))
    widest = std::max(widest, traits_.gates * hidden);
  if (team_targets_->narrow_matrices) gradient_strip_ = arena.rows(kStripRows, 1, widest, real_);
  operand_matrix_ = Matrix(arena, products_, Matrix::Layout::cached_across_depth, {tokens, widest}, operand_,
                           Packing::none);
  if (products_.per_word > 1) {
    adjoint_panel_ =
        arena.allocate(ceil_div(tokens, products_.per_word) * kAdjointPanelColumns * size_of(real_));
  }
  const Plan& plan = job_.plan;
  if (const IntegerKernels* integers = plan.input.integers ? plan.input.integers : plan.recurrent.integers)
    int16_gradient_ = arena.make<Int16Gradient>(arena, *integers, products_, tokens, widest);

  for (int which = 0; which < kWeightCount; ++which) {
    // The stage kernels sum the gates' adjoints whether or not there is a bias.
    const WeightShape shape = weight_shape(spec_, traits_, which);
    const bool summed = which == kBiasHh ? traits_.separate_e : which == kBiasIh || shape.rows > 0;
    if (shape.is_matrix || !summed) continue;
    sums_[which] = arena.rows(gradients_.by_row ? job_.plan.block_rows : 1, shape.columns / hidden,
                              round_up(units_.size, products_.lanes), real_);
    if (!gradients_.by_row) sums_[which].row_stride = 0;
    // A norm may take adjacent gates as one run. It adds zeros past the end of a run.
    if (which == kGainIh || which == kGainHh) sums_[which].gate_stride = units_.size * size_of(real_);
  }
}

void BackwardWorker::finish_chunk(const Chunk& chunk) {
  const RecordLayout& record = job_.record;
  const int64_t hidden = spec_.hidden_size, outputs = spec_.output_size;
  void* const* wanted = targets_->weights;
  const auto recorded = [&](int64_t offset) {
    return [this, offset](int64_t t, int64_t token) { return Rows(records_at(t, token).from_unit(offset)); };
  };

  if (inputs_.size > 0) write_input_gradient(chunk);
  if (wanted[kWeightIh]) {
    gather_operand(chunk, chunk.begin, spec_.input_size, {}, [&](int64_t t, int64_t) { return input_at(t); });
    add_matrix_gradient(kWeightIh, 0, traits_.gates * hidden, d_a_);
  }
  if (wanted[kWeightHh]) {
    // An absent initial state adds nothing.
    const int64_t first_step = std::max<int64_t>(chunk.begin, direction_->initial[kH] ? 0 : 1);
    const Block adjoints = d_e_.from_row(tokens_in(chunk.begin, first_step));
    const Rows mask = rows_of(direction_->dropout_mask, 0);
    gather_operand(chunk, first_step, outputs, mask, recorded(record.states[kH]));
    add_matrix_gradient(kWeightHh, 0, traits_.first_gates * hidden, adjoints);
    if (traits_.link == Link::product) {
      gather_operand(chunk, first_step, hidden, mask, recorded(record.link));
      add_matrix_gradient(kWeightHh, traits_.first_gates * hidden, hidden, adjoints);
    }
  }
  if (wanted[kWeightHr]) {
    gather_operand(chunk, chunk.begin, hidden, {}, recorded(record.unprojected));
    add_matrix_gradient(kWeightHr, 0, outputs, d_projected_);
  }
  for (int64_t row = 0; row < rows_apart(); ++row) add_vector_gradients(row);
  first_chunk_ = false;
}

void BackwardWorker::write_input_gradient(const Chunk& chunk) {
  if (inputs_.size > kWideInput && chunk.end == chunk.begin + 1 && !job_.order.ragged() &&
      spec_.dtype == real_ && !targets_->adds_to_input)
    return input_weights_.multiply(
        {.c = d_input_.at(time(chunk.begin)).block, .a = d_a_, .rows = chunk.tokens});
  input_weights_.multiply({.c = d_x_, .a = d_a_, .rows = chunk.tokens});

  Block d_x = d_x_;
  for (int64_t step = chunk.begin; step < chunk.end; ++step) {
    const int64_t t = time(step), rows = alive(t);
    const Rows target = d_input_.at(t);
    targets_->adds_to_input ? add(target, d_x, rows, inputs_.size)
                            : write_step(target, d_x, rows, inputs_.size);
    d_x = d_x.from_row(rows);
  }
}

// Makes what a weight multiplied, from `first_step` on, an operand. source(t, record number) gives it.
template <class Source>
void BackwardWorker::gather_operand(const Chunk& chunk, int64_t first_step, int64_t width, const Rows& mask,
                                    Source source) {
  const int64_t first_record = chunk.first_record + tokens_in(chunk.begin, first_step);
  operand_tokens_ = 0, operand_width_ = width, operand_steps_ = {first_step, chunk.end - first_step};
  for (int64_t step = first_step; step < chunk.end; ++step) {
    const int64_t t = time(step), rows = alive(t);
    copy_masked(operand_rows_.from_row(operand_tokens_), source(t, first_record + operand_tokens_), mask,
                rows, width);
    operand_tokens_ += rows;
  }
}

// This slice's part of `rows` rows of the gradient.
void BackwardWorker::add_matrix_gradient(Weight which, int64_t first_row, int64_t rows,
                                         const Block& adjoints) {
  Range own = split(rows, slices_, seat_.slice, kSliceUnits);
  own.begin += first_row;
  if (own.size == 0) return;
  if (!gradients_.by_row) return add_product(which, 0, own, adjoints, operand_rows_, operand_tokens_);
  for (int64_t row = 0; row < rows_; ++row) {
    const int64_t tokens = find_tokens_of(row);
    copy(row_adjoints_.from_unit(own.begin), Rows(adjoints.from_unit(own.begin), row_tokens_), tokens,
         own.size);
    copy(row_operand_, Rows(operand_rows_, row_tokens_), tokens, operand_width_);
    if (tokens > 0 || first_chunk_) add_product(which, row, own, row_adjoints_, row_operand_, tokens);
  }
}

// Fills row_tokens_, and returns their number.
int64_t BackwardWorker::find_tokens_of(int64_t row) const {
  int64_t count = 0;
  for (int64_t step = 0, token = 0; step < operand_steps_.size; ++step) {
    const int64_t rows = alive(time(operand_steps_.begin + step));
    if (row < rows) row_tokens_[count++] = token + row;
    token += rows;
  }
  return count;
}

// Absent where it is not wanted. `row` is one of the block's, and counts only by row.
Block BackwardWorker::gradient_of(int which, int64_t row, int64_t length, DType dtype) const {
  const Block first{static_cast<char*>(targets_->weights[which]), length * size_of(dtype), 0, dtype};
  return gradients_.by_row ? first.from_unit(batch_row(row) * weight_shape(spec_, traits_, which).size())
                           : first;
}

// The gradient's rows `own`: their adjoints, transposed, times the operand. For a transposed gradient the two
// change places.
void BackwardWorker::add_product(Weight which, int64_t block_row, Range own, const Block& adjoints,
                                 const Block& operand, int64_t tokens) {
  const bool swapped = gradients_.like_weights && is_transposed(which);
  const int64_t first = own.begin;
  const int64_t length = swapped ? weight_shape(spec_, traits_, which).rows : operand_width_;
  const Block gradient = gradient_of(which, block_row, length, gradient_strip_ ? spec_.dtype : real_);
  const Block right = swapped ? adjoints.from_unit(first) : operand;
  const Product whole{.c = swapped ? gradient.from_unit(first) : gradient.from_row(first),
                      .a = swapped ? operand : adjoints.from_unit(first),
                      .rows = swapped ? operand_width_ : own.size,
                      .columns = swapped ? own.size : operand_width_,
                      .depth = tokens,
                      .accumulate = !first_chunk_,
                      .a_transposed = true};
  if (treatment_of(which).integers && tokens >= Int16Gradient::kFewestTokens)
    return int16_gradient_->multiply(whole, right, swapped);

  operand_matrix_.bind(right, {whole.depth, whole.columns});
  const int64_t stride = gradient_strip_ ? kStripRows : adjoint_panel_ ? kAdjointPanelColumns : whole.rows;
  for (int64_t row = 0; row < whole.rows; row += stride) {
    Product part = whole;
    const int64_t count = part.rows = std::min(stride, whole.rows - row);
    part.c = gradient_strip_ ? gradient_strip_ : whole.c.from_row(row);
    part.a = whole.a.from_unit(row);
    if (adjoint_panel_) {  // the tokens are the depth here, so they must be paired
      products_.pack(adjoint_panel_, part.a, tokens, count, kAdjointPanelColumns);
      part.a = {adjoint_panel_, round_up(count, products_.lanes) * size_of(real_)};
    }
    operand_matrix_.multiply(std::move(part));
    if (gradient_strip_) copy(whole.c.from_row(row), gradient_strip_, count, whole.columns);
  }
}

void BackwardWorker::add_vector_gradients(int64_t row) {
  const int64_t hidden = spec_.hidden_size;
  const auto gradient = [&](int which) {
    return gradient_of(which, row, hidden, real_).from_unit(units_.begin);
  };
  for (int which = 0; which < kWeightCount; ++which) {
    // Where d.e is d.a, one sum serves both biases.
    const Block twin = which == kBiasIh && !traits_.separate_e ? gradient(kBiasHh) : Block{};
    const Block total = targets_->weights[which] ? gradient(which) : twin;
    if (!sums_[which] || !total) continue;
    const int64_t gates = weight_shape(spec_, traits_, which).columns / hidden;
    lanes_.drain(total, sums_[which].from_row(row).gates_as_rows(), first_chunk_, gates, units_.size);
    copy(twin, total, gates, units_.size);
  }
}

void BackwardWorker::clear_sums() const {
  for (int which = 0; which < kWeightCount; ++which) {
    if (!sums_[which]) continue;
    const int64_t gates = weight_shape(spec_, traits_, which).columns / spec_.hidden_size;
    copy(sums_[which], {}, rows_apart(), gates * round_up(units_.size, products_.lanes));
  }
}

}  // namespace fused_rnn::cpu
