#include "cuda/gradients.h"

#include <algorithm>

namespace fused_rnn::cuda {
namespace {

// Taller columns are summed in parts first, to give every SM some.
constexpr int64_t kRowsPerPart = 512, kMaxParts = 64;

}  // namespace

Gradients::Gradients(Job& job, const Plan& plan, const LayerGradients& wanted, const Matrix& gate_buffer)
    : job_(job), spec_(job.spec), plan_(plan), wanted_(wanted) {
  const auto allocate = [&](int64_t width) {
    return job.allocate(spec_.dtype, job.chunk_tokens(plan), width);
  };
  adjoints_.a = gate_buffer.data ? gate_buffer : allocate(job.gate_width);
  adjoints_.e = job.traits.separate_e || spec_.layer_norm ? allocate(job.gate_width) : adjoints_.a;
  if (spec_.projection) adjoints_.projected = allocate(spec_.output_size);
  lay_out_row_sums();
  if (!wanted.input) return;
  weight_ih_ = job.weights(kWeightIh);
  // The two directions meet a token in different chunks, and either may come first.
  input_is_zeroed_ = spec_.directions == 2 && job.chunk_count(plan) > 1;
  if (input_is_zeroed_) {
    job.device.fill(wanted.input.data, 0,
                    job.layer.sequence.tokens * spec_.input_size * size_of(spec_.dtype));
  }
}

bool Gradients::is_wanted(Weight which) const {
  return wanted_.directions[0].weights[which] || wanted_.directions[1].weights[which];
}

// Without layer norm the biases' gradients are column sums of the gate adjoints, and need no sums of their
// own.
void Gradients::lay_out_row_sums() {
  int64_t width = 0;
  for (int w = 0; w < kWeightCount; ++w) {
    const WeightShape shape = weight_shape(spec_, job_.traits, w);
    const bool from_gates = !spec_.layer_norm && (w == kBiasIh || w == kBiasHh);
    const bool summed = is_wanted(Weight(w)) && !shape.is_matrix && !from_gates;
    adjoints_.row_sums_at[w] = summed ? int(width) : -1;
    if (summed) width += shape.size();
  }
  if (width == 0) return;
  adjoints_.row_sums = job_.allocate_dense(job_.real, job_.batch, width);
  job_.device.fill(adjoints_.row_sums.data, 0, spec_.directions * job_.batch * width * size_of(job_.real));
}

void Gradients::add(Chunk chunk, const Records& records) {
  std::vector<ColumnSum> sums;
  for (int d = 0; d < spec_.directions; ++d) {
    const Span span = job_.span(chunk, d);
    if (wanted_.input) add_input(d, span);
    add_matrices(d, span, records[d]);
    if (spec_.layer_norm) continue;
    const auto sum = [&](const Matrix& adjoint, void* to, void* also_to) {
      if (!to && !also_to) return;
      sums.push_back(
          {adjoint.batch(d).view(), {to, also_to}, span.tokens, int(job_.gate_width), 1, accumulate_});
    };
    void* const* results = wanted_.directions[d].weights;
    sum(adjoints_.a, results[kBiasIh], job_.traits.separate_e ? nullptr : results[kBiasHh]);
    if (job_.traits.separate_e) sum(adjoints_.e, results[kBiasHh], nullptr);
  }
  sum_columns(sums);
  accumulate_ = true;
}

void Gradients::finish() {
  std::vector<ColumnSum> sums;
  for (int d = 0; d < spec_.directions; ++d) {
    for (int w = 0; w < kWeightCount; ++w) {
      void* to = wanted_.directions[d].weights[w];
      if (!to || adjoints_.row_sums_at[w] < 0) continue;
      const View from = adjoints_.row_sums.batch(d).shifted(adjoints_.row_sums_at[w]).view();
      sums.push_back({from, {to}, job_.batch, int(weight_shape(spec_, job_.traits, w).size())});
    }
  }
  sum_columns(sums);
}

void Gradients::add_input(int direction, const Span& span) {
  const Matrix all{wanted_.input.data, spec_.dtype, spec_.input_size};
  job_.multiply({.a = adjoints_.a.batch(direction),
                 .b = weight_ih_.of[direction],
                 .c = all.from_row(span.first_token),
                 .m = span.tokens,
                 .n = spec_.input_size,
                 .k = job_.gate_width,
                 .accumulate = input_is_zeroed_ || direction > 0});
}

void Gradients::add_matrices(int direction, const Span& span, const Matrix& records) {
  void* const* results = wanted_.directions[direction].weights;
  const auto recorded = [&](int64_t field) { return records.shifted(field / size_of(spec_.dtype)); };
  // The weight's rows [first, end) get those columns of the adjoint times the operand.
  const auto add_rows = [&](Weight which, int64_t first, int64_t end, const Matrix& adjoint,
                            const Matrix& operand) {
    const int64_t columns = weight_shape(spec_, job_.traits, which).columns;
    job_.multiply({.a = adjoint.batch(direction).shifted(first).transposed(),
                   .b = operand,
                   .c = Matrix{results[which], job_.real, columns}.from_row(first),
                   .m = end - first,
                   .n = columns,
                   .k = span.tokens,
                   .accumulate = accumulate_});
  };
  const int64_t first_width = job_.traits.first_gates * spec_.hidden_size;
  if (results[kWeightIh])
    add_rows(kWeightIh, 0, job_.gate_width, adjoints_.a, job_.inputs(plan_, span, true));
  if (results[kWeightHh]) {
    add_rows(kWeightHh, 0, first_width, adjoints_.e,
             dropped_h(direction, span, recorded(job_.record.states[kH])));
    if (job_.traits.link == Link::product) {
      add_rows(kWeightHh, first_width, job_.gate_width, adjoints_.e, recorded(job_.record.link));
    }
  }
  if (results[kWeightHr]) {
    add_rows(kWeightHr, 0, spec_.output_size, adjoints_.projected, recorded(job_.record.unprojected));
  }
}

// h as W_hh saw it.
Matrix Gradients::dropped_h(int direction, const Span& span, const Matrix& h) {
  const View& mask = job_.layer.directions[direction].dropout_mask;
  if (!mask) return h;
  if (!dropped_h_.data) dropped_h_ = job_.allocate(spec_.dtype, job_.chunk_tokens(plan_), spec_.output_size);
  job_.copy_tokens(job_.sequence_view(h.from_row(-span.first_token)), span, dropped_h_.batch(direction),
                   spec_.output_size, mask.data);
  return dropped_h_.batch(direction);
}

void Gradients::sum_columns(const std::vector<ColumnSum>& sums) {
  std::vector<ColumnSum> first, second = sums;
  for (ColumnSum& sum : second) {
    const int parts = int(std::min(ceil_div(sum.rows, kRowsPerPart), kMaxParts));
    if (parts == 1) continue;
    if (part_sums_.size() == first.size()) part_sums_.emplace_back(nullptr, 0);
    auto& [buffer, width] = part_sums_[first.size()];
    if (width < sum.width) {
      width = sum.width;
      buffer = job_.device.allocate(kMaxParts * width * size_of(job_.real));
    }
    first.push_back({sum.from, {buffer}, sum.rows, sum.width, parts});
    sum.from = Matrix{buffer, job_.real, sum.width}.view();
    sum.rows = parts;
  }
  launch_sums(first);
  launch_sums(second);
}

void Gradients::launch_sums(const std::vector<ColumnSum>& sums) {
  if (sums.empty()) return;
  ColumnSumParams params;
  Launch shape{.blocks_y = int64_t(sums.size()),
               .threads = kUtilityThreads,
               .shared_bytes = kUtilityThreads * sizeof(double)};
  for (size_t i = 0; i < sums.size(); ++i) {
    params.jobs[i] = sums[i];
    shape.blocks_x = std::max(shape.blocks_x, sums[i].parts * ceil_div(sums[i].width, kWarpSize));
  }
  job_.launch(column_sum_kernel(job_.real), shape, params);
}

}  // namespace fused_rnn::cuda
