// What the forward and backward time loops share: the carried state, and the launching of step kernels.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/sequence.h"
#include "cuda/job.h"

namespace fused_rnn::cuda {

template <class Params>
class TimeLoop {
  static constexpr bool kForward = std::is_same_v<Params, ForwardParams>;

 public:
  TimeLoop(const TimeLoop&) = delete;
  const Plan plan;

 protected:
  explicit TimeLoop(Job& work)
      : plan(work.plan(kForward ? Pass::forward : Pass::backward)), job(work), spec(work.spec) {
    describe_layer();
    for (int s = 0; s < job.traits.states; ++s)
      states[s] = job.allocate_dense(job.real, job.batch, spec.width_of(s));
    operand = job.allocate_dense(spec.dtype, job.batch, plan.operand_stride);
    point(&Track::h, states[kH]);
    point(&Track::c, states[kC]);
    point(&Track::next_operand, operand);
    is_stepwise() ? prepare_stepwise() : prepare_tiles();
  }

  bool is_stepwise() const { return plan.tiling.schedule == Schedule::stepwise; }

  template <class Field, class Owner>
  void point(Field Owner::* field, const Matrix& buffer) {
    for (int d = 0; d < spec.directions && buffer.data; ++d) params.tracks[d].*field = buffer.batch(d).data;
  }

  static TokenRows token_rows(const Matrix& rows) {
    if (!rows.data) return {};
    return {static_cast<char*>(rows.data), int(std::max<int64_t>(rows.stride, 1) * size_of(rows.dtype))};
  }

  void enter(Chunk chunk, const Records& records) {
    for (int d = 0; d < spec.directions; ++d) {
      const Span span = job.span(chunk, d);
      params.tracks[d].first_token = span.first_token;
      params.tracks[d].tokens = int(span.tokens);
      params.tracks[d].records = token_rows(records[d]);
    }
  }

  void allocate_scratch(int64_t width) {
    const Matrix scratch = job.allocate(job.real, job.batch, width);
    params.scratch_stride = int(scratch.stride);
    point(&Track::scratch, scratch);
  }

  // A kernel that normalises sums over a row, so one block takes all of it.
  void launch_rows(Kernel<Params> kernel, int64_t step, bool normalizes = false) {
    const int threads =
        int(std::min<int64_t>(round_up(spec.hidden_size, kWarpSize), normalizes ? kMaxRowThreads : 128));
    params.step = int(step);
    job.launch(kernel,
               {.blocks_x = job.batch,
                .blocks_y = spec.directions,
                .threads = threads,
                .shared_bytes = normalizes ? kRowSharedBytes : 0,
                .blocks_z = normalizes ? 1 : int(ceil_div(spec.hidden_size, threads))},
               params);
  }

  // Runs `count` steps from `step` on, downwards in the backward pass.
  void launch_tiles(int64_t step, int64_t count) {
    const Tiling& tiling = plan.tiling;
    const Kernel<Params> kernel = tile_kernel();
    Launch shape{.blocks_x = int64_t(tiling.members) * tiling.teams,
                 .blocks_y = tiling.directions,
                 .threads = kTileThreads,
                 .shared_bytes = tiling.shared_bytes,
                 .cluster_size = tiling.schedule == Schedule::cluster ? tiling.members : 0,
                 .cooperative = tiling.schedule == Schedule::grid};
    for (int64_t done = 0; done < count; done += plan.launch_steps) {
      params.step = int(kForward ? step + done : step - done);
      params.steps = int(std::min(plan.launch_steps, count - done));
      // Whatever follows the last step may read its results before waiting, as it would read weights.
      params.has_successor = done + params.steps < count;
      point(&Track::operand, operand);
      std::swap(operand, other_operand_);
      point(&Track::next_operand, operand);
      for (int d = 0; d < spec.directions; d += tiling.directions) {
        params.first_direction = d;
        if (shape.cooperative) empty_mailboxes();
        job.launch(kernel, shape, params);
      }
      // An early start reads the packed weights, so the first launch waits in the ordinary way.
      shape.early_start = tiling.schedule == Schedule::tiled && job.device.limits().architecture >= 90;
    }
  }

  Job& job;
  const Spec& spec;
  Params params;
  Matrix states[kMostStates], operand;
  // Stepwise.
  Matrix product, inner_operand, inner_product;
  WeightMatrices weight_hh, weight_hr;

 private:
  void describe_layer() {
    params.timeline = job.timeline;
    params.record = job.record;
    params.tiling = plan.tiling;
    params.stalled = job.device.stalled;
    if (params.stalled) params.patience_seconds = 1;
    params.hidden = int(spec.hidden_size);
    params.outputs = int(spec.output_size);
    params.operand_stride = plan.operand_stride;
    params.panel_stride = plan.panel_stride;
    params.projection = spec.projection;
    params.zoneout = job.layer.zoneout;
    params.has_extras = params.has_zoneout = params.zoneout != 0;
    params.zoneout_threshold = zoneout_threshold(params.zoneout);
    for (int d = 0; d < spec.directions; ++d) {
      const Direction& direction = job.layer.directions[d];
      for (int w = 0; w < kWeightCount; ++w) params.tracks[d].weights[w] = direction.weights[w].data;
      params.tracks[d].dropout_mask = direction.dropout_mask.data;
      params.tracks[d].zoneout_seed = direction.zoneout_seed;
    }
  }

  void prepare_stepwise() {
    weight_hh = job.weights(kWeightHh);
    if (spec.projection) weight_hr = job.weights(kWeightHr);
    product = job.allocate(job.real, job.batch, kForward ? job.gate_width : spec.output_size);
    params.product_stride = int(product.stride);
    point(&Track::product, product);
    if (!spec.projection && job.traits.link == Link::none) return;
    params.inner_stride = int(round_up(spec.hidden_size, kAlignment));
    inner_operand = job.allocate_dense(spec.dtype, job.batch, params.inner_stride);
    inner_product = job.allocate_dense(job.real, job.batch, params.inner_stride);
    point(&Track::inner_operand, inner_operand);
    point(&Track::inner_product, inner_product);
  }

  void prepare_tiles() {
    const Tiling& tiling = plan.tiling;
    pack_weights();
    other_operand_ = job.allocate_dense(spec.dtype, job.batch, plan.operand_stride);
    for (int d = 0; d < spec.directions; ++d)
      job.copy_rows({}, other_operand_.batch(d), 0);  // for its padding
    if (tiling.schedule == Schedule::grid) {
      const int64_t pieces = tiling.directions * mailbox_pieces(plan.launch_steps);
      mailboxes_ = static_cast<Piece*>(job.device.allocate(pieces * kPieceBytes));
    }
  }

  bool is_plain() const {
    const bool drops = params.tracks[0].dropout_mask || params.tracks[1].dropout_mask;
    return !params.has_extras && !drops && !params.timeline.is_cut && !params.timeline.first_tokens;
  }

  Kernel<Params> tile_kernel() const {
    const Schedule schedule = plan.tiling.schedule;
    const TileKernels kernels = schedule == Schedule::tiled     ? tiled_kernels(spec)
                                : !is_plain()                   ? persistent_kernels(spec)
                                : schedule == Schedule::block   ? plain_block_kernels(spec)
                                : schedule == Schedule::cluster ? plain_cluster_kernels(spec)
                                                                : plain_grid_kernels(spec);
    if constexpr (kForward) {
      return kernels.forward;
    } else {
      return kernels.backward;
    }
  }

  void pack_weights() {
    const Tiling& tiling = plan.tiling;
    PackParams pack{
        .pieces = int64_t(tiling.members) * tiling.warps() * tiling.depth * weight_pieces(job.traits.gates),
        .hidden = params.hidden,
        .panels = job.traits.gates,
        .pass = kForward ? Pass::forward : Pass::backward,
        .tiling = tiling};
    pack.packed = static_cast<Piece*>(job.device.allocate(spec.directions * pack.pieces * kPieceBytes));
    for (int d = 0; d < spec.directions; ++d) {
      pack.weights[d] = job.layer.directions[d].weights[kWeightHh];
      params.tracks[d].packed_weights = pack.packed + d * pack.pieces;
    }
    job.device.launch(pack_kernel(spec.dtype), utility_launch(pack.pieces, spec.directions), pack);
  }

  int64_t mailbox_pieces(int64_t steps) const {
    return (steps - 1) * job.batch * plan.tiling.operand_row_bytes / kPieceBytes;
  }

  void empty_mailboxes() {
    const int64_t pieces = mailbox_pieces(params.steps);
    for (int i = 0; i < plan.tiling.directions; ++i) {
      params.tracks[params.first_direction + i].mailboxes = mailboxes_ + i * pieces;
    }
    const MailboxParams all{mailboxes_, int(plan.tiling.directions * pieces), kForward ? 1 : job.traits.gates,
                            plan.tiling};
    if (pieces) job.launch(mailbox_kernel(), utility_launch(all.pieces), all);
  }

  Matrix other_operand_;
  Piece* mailboxes_ = nullptr;
};

}  // namespace fused_rnn::cuda
