#include "cuda/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>

#include "cuda/kernels.h"

namespace fused_rnn::cuda {
namespace {

constexpr const char* kNames[kScheduleCount] = {"stepwise", "tiled", "block", "cluster", "grid"};

// Costs are microseconds per step on an H100, estimated from published figures and not yet measured. They
// only rank plans that are all correct.
constexpr double kImpossible = std::numeric_limits<double>::infinity();
constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kL2BytesPerMicrosecond = 35e3;  // into one SM, while all of them read
constexpr double kLaunchGap = 1.5, kBlockStart = 0.002, kHostLaunch = 3, kHostCublasCall = 7;
constexpr double kL2Trip = 0.2, kClusterHop = 0.25, kGridHop = 0.65;
// Outside its product a step is bound by latency, so it costs as many instructions as tools/compile_cuda.py
// counts. Two warps share a scheduler, and each waits for its own results.
constexpr double kInstruction = 3 / kCyclesPerMicrosecond;

constexpr int kMaxTileRows = 64;
constexpr int64_t kMaxTileHidden = 8192,
                  kMaxTileBatch = 1 << 20;  // keeps the tile kernel's indices in 32 bits

struct Candidate {
  Tiling tiling;
  double cost = kImpossible;
};

class Planner {
 public:
  Planner(const Problem& problem, Pass pass, const Limits& limits)
      : problem_(problem),
        spec_(problem.spec),
        limits_(limits),
        traits_(traits_of(spec_)),
        element_(int(size_of(spec_.dtype))),
        forward_(pass == Pass::forward),
        operand_panels_(forward_ ? 1 : traits_.gates) {}

  Plan plan(Schedules allowed, Schedules usable) const {
    Candidate best = cheapest(allowed & usable);
    const bool fell_back = best.cost == kImpossible;
    if (fell_back) best = cheapest((only(Schedule::stepwise) | only(Schedule::tiled)) & usable);
    Plan plan = completed(best);
    plan.reason = allowed == only(best.tiling.schedule) ? "forced"
                  : tile_obstacle()                     ? tile_obstacle()
                  : !(allowed & usable)                 ? "the forced schedule has failed on this device"
                  : fell_back ? "the forced schedule cannot hold this layer on this device"
                              : "the lowest estimated cost";
    return plan;
  }

  std::vector<Plan> ranked(Schedules allowed) const {
    std::vector<Plan> plans;
    for_candidates(allowed, [&](const Candidate& next) {
      if (next.cost != kImpossible) plans.push_back(completed(next));
    });
    std::ranges::stable_sort(plans, {}, &Plan::cost);
    return plans;
  }

 private:
  Plan completed(const Candidate& chosen) const {
    Plan plan{.tiling = chosen.tiling, .chunk_steps = chunk_steps(), .cost = chosen.cost};
    const Schedule schedule = plan.tiling.schedule;
    if (schedule == Schedule::stepwise) {
      plan.panel_stride = int(forward_ ? spec_.output_size : spec_.hidden_size);
      plan.operand_stride = int(round_up(operand_panels_ * plan.panel_stride, kAlignment));
    } else {
      plan.operand_stride = plan.tiling.operand_row_bytes / element_;
    }
    if (is_persistent(schedule)) plan.launch_steps = plan.chunk_steps + 1;  // backward may add step -1
    if (schedule == Schedule::grid) {
      const int64_t step_bytes = plan.tiling.directions * problem_.batch * plan.operand_stride * element_;
      plan.launch_steps = std::min(plan.launch_steps, 1 + limits_.mailbox_bytes / step_bytes);
    }
    return plan;
  }

  // At least chunk_bytes / 16 KiB tokens, so that a wide layer's products stay large. Recomputing
  // holds one chunk's records, so it takes an eighth of the layer unless that is small anyway.
  int64_t chunk_steps() const {
    const int64_t token_bytes = spec_.directions * traits_.gates * spec_.hidden_size * element_;
    int64_t tokens = limits_.chunk_bytes / std::min<int64_t>(token_bytes, 16 << 10);
    if (problem_.recompute) tokens = std::clamp(problem_.steps * problem_.batch / 8, tokens / 32, tokens);
    const int64_t chunks = ceil_div(problem_.steps, std::max<int64_t>(tokens / problem_.batch, 1));
    return std::min(problem_.steps, round_up(ceil_div(problem_.steps, chunks), kCheckpointSteps));
  }

  const char* tile_obstacle() const {
    if (spec_.dtype == DType::float64) return "the other schedules have no float64";
    if (spec_.dtype == DType::bfloat16 && limits_.architecture < 80) return "bfloat16 tiles need sm_80";
    if (spec_.layer_norm || spec_.projection || !is_tileable(traits_)) {
      return "only it runs layer norm, projections, peepholes and two-stage cells";
    }
    if (spec_.hidden_size > kMaxTileHidden || problem_.batch > kMaxTileBatch) return "too large for a tile";
    return nullptr;
  }

  Candidate cheapest(Schedules allowed) const {
    Candidate best;
    for_candidates(allowed, [&](const Candidate& next) {
      if (next.cost < best.cost) best = next;
    });
    return best;
  }

  template <class Visitor>
  void for_candidates(Schedules allowed, Visitor visit) const {
    if (allowed & only(Schedule::stepwise)) {
      visit(Candidate{.cost = stepwise_cost()});
      if (problem_.steps == 1) return;  // packing the weights would cost more than the step
    }
    if (tile_obstacle()) return;
    for (Schedule schedule : {Schedule::tiled, Schedule::block, Schedule::cluster, Schedule::grid}) {
      if (!(allowed & only(schedule))) continue;
      for (int unit_bits = 4; (1 << unit_bits) <= kTileWarps * kGroupUnits; ++unit_bits) {
        for (int rows = 1; rows <= kMaxTileRows && rows < 2 * problem_.batch; rows *= 2) {
          visit(candidate(schedule, unit_bits, int(std::min<int64_t>(rows, problem_.batch))));
        }
      }
    }
  }

  bool uses_tensor_cores() const {
    return element_ == 2 || (problem_.allow_tf32 && limits_.architecture >= 80);
  }

  double stepwise_cost() const {
    const double weights = double(spec_.directions) * traits_.gates * spec_.hidden_size * spec_.output_size;
    const double units = double(spec_.directions) * problem_.batch * spec_.hidden_size;
    const double products_per_sm = element_ == 2 ? 1.5e6 : uses_tensor_cores() ? 0.75e6 : 0.15e6;
    const double bytes = weights * element_ + units * (traits_.gates * (8 + 2 * element_) + 24);
    const double busy = weights * problem_.batch / products_per_sm + bytes / kL2BytesPerMicrosecond;
    return std::max(kHostLaunch + kHostCublasCall, 4 * kLaunchGap + busy / limits_.multiprocessors);
  }

  int shared_slabs(const Tiling& tiling) const {
    return std::max(0, tiling.depth - (is_persistent(tiling.schedule) ? held_slabs(traits_.gates) : 0));
  }

  void lay_out_shared_memory(Tiling& tiling) const {
    const auto take = [&](int bytes) {
      const int at = tiling.shared_bytes;
      tiling.shared_bytes += int(round_up(bytes, 128));
      return at;
    };
    // Both strides are odd multiples, which spreads a warp's rows over the banks.
    tiling.operand_row_bytes = (operand_panels_ * tiling.slabs() | 1) * kSlabBytes;
    const int sum_bytes = (forward_ ? padded_sums(traits_.gates) : 1) * tiling.units() * int(sizeof(float));
    tiling.partial_row_bytes = tiling.splits * sum_bytes + kPieceBytes;
    take(tiling.warps() * shared_slabs(tiling) * weight_pieces(traits_.gates) * kPieceBytes);
    tiling.operand_at =
        take((tiling.schedule == Schedule::cluster ? 2 : 1) * tiling.rows * tiling.operand_row_bytes);
    tiling.partials_at = take(tiling.rows * tiling.partial_row_bytes);
    const bool in_place = tiling.schedule == Schedule::block;
    const int own_bytes = operand_panels_ * std::max(tiling.units() * element_, kSlabBytes);
    tiling.outbox_row_bytes = in_place ? tiling.operand_row_bytes : own_bytes;
    tiling.outbox_at = in_place ? tiling.operand_at : take(tiling.rows * tiling.outbox_row_bytes);
    tiling.barriers_at = take(tiling.schedule == Schedule::cluster ? 2 * int(sizeof(uint64_t)) : 0);
  }

  // For one range of rows.
  double tile_cost(const Tiling& tiling) const {
    const double sweeps = double(ceil_div(tiling.rows, tiling.tensor_cores ? 16 : 2));
    const double multiply = tiling.tensor_cores ? 4.0 * ceil_div(tiling.rows, 8) : 6 * sweeps;
    const double cycles =
        kTileWarps * traits_.gates * (tiling.depth * multiply + shared_slabs(tiling) * 8 * sweeps);
    const double transfer = tiling.rows * tiling.operand_row_bytes / kL2BytesPerMicrosecond;
    const int64_t pieces = tiling.rows * tiling.operand_row_bytes / kPieceBytes;
    const double exchange = tiling.schedule == Schedule::block     ? 0
                            : tiling.schedule == Schedule::cluster ? kClusterHop + transfer / 2
                                                                   : kGridHop + transfer;
    // A thread's later rows wait for their loads, and so does each later part of a mailbox.
    const int64_t trips =
        cell_rounds(tiling) - 1 + (tiling.schedule == Schedule::grid ? (pieces - 1) / kPollPieces : 0);
    return exchange + trips * kL2Trip + cycles / kCyclesPerMicrosecond +
           instructions(tiling, pieces) * kInstruction;
  }

  // In a round, every thread of a block does one unit.
  static int64_t cell_rounds(const Tiling& tiling) {
    return ceil_div(tiling.rows * tiling.units(), kTileThreads);
  }

  // Of one warp, without the product. `tiled` has no instance for plain layers.
  double instructions(const Tiling& tiling, int64_t pieces) const {
    double fixed = 50, round = 120 + (tiling.splits - 1) * (forward_ ? 1 + traits_.gates : 2);
    if (element_ == 4 && forward_) round += 35;  // the finer activations
    if (cell_rounds(tiling) > 1) round += 30;    // the state goes through memory
    if (tiling.schedule == Schedule::tiled) round += 150;
    if (tiling.schedule == Schedule::cluster) {
      fixed += 20;
      round += 20 + ceil_div(tiling.members * element_, kPieceBytes) * (3 + 3 * operand_panels_);
    } else if (tiling.schedule == Schedule::grid) {
      fixed += 55 + 5 * ceil_div(pieces, kTileThreads);
      round += 35;
    }
    return fixed + cell_rounds(tiling) * round;
  }

  // How many teams the device runs at once. Counting one block per SM is safe whatever a kernel needs.
  int resident_teams(const Tiling& tiling) const {
    switch (tiling.schedule) {
      case Schedule::block:
        return tiling.members == 1 ? limits_.multiprocessors : 0;
      case Schedule::cluster:  // st.async needs a cluster of several blocks
        return tiling.members > 1 && tiling.members <= kMaxClusterSize ? limits_.clusters[tiling.members] : 0;
      case Schedule::grid:
        return limits_.cooperative ? limits_.multiprocessors / tiling.members : 0;
      default:
        return std::max(1, limits_.multiprocessors / tiling.members);
    }
  }

  Candidate candidate(Schedule schedule, int unit_bits, int rows) const {
    Tiling tiling{.schedule = schedule,
                  .tensor_cores = uses_tensor_cores(),
                  .members = int(ceil_div(spec_.hidden_size, 1 << unit_bits)),
                  .directions = spec_.directions,
                  .rows = rows,
                  .unit_bits = unit_bits};
    const int64_t slabs = ceil_div(spec_.hidden_size * element_, kSlabBytes);
    tiling.splits = std::min(kTileWarps / tiling.groups(), int(std::bit_floor(uint64_t(slabs))));
    tiling.depth = int(ceil_div(slabs, tiling.splits));
    tiling.live_pieces = int(ceil_div(spec_.hidden_size * element_, kPieceBytes));
    lay_out_shared_memory(tiling);
    const int resident = resident_teams(tiling);
    if (tiling.shared_bytes > limits_.shared_bytes || resident == 0) return {};

    // Blocks and clusters keep the operand on chip, so they take one range of rows each and queue up.
    const int64_t ranges = ceil_div(problem_.batch, rows);
    if (schedule == Schedule::block || schedule == Schedule::cluster) {
      tiling.teams = int(ranges);
      tiling.team_rows = rows;
      return {tiling, ceil_div(ranges * spec_.directions, resident) * tile_cost(tiling)};
    }
    if (schedule == Schedule::grid) tiling.directions = std::min(spec_.directions, resident);
    const int64_t team_ranges = ceil_div(ranges, std::max(resident / tiling.directions, 1));
    tiling.teams = int(ceil_div(ranges, team_ranges));
    tiling.team_rows = int(team_ranges * rows);
    const double cost = team_ranges * tile_cost(tiling);
    if (schedule == Schedule::grid) return {tiling, cost * spec_.directions / tiling.directions};

    // A launch loads its weights during the previous one's work, if there is room for both.
    const int blocks = tiling.members * tiling.teams * tiling.directions;
    const bool overlaps =
        limits_.architecture >= 90 &&
        (2 * blocks <= limits_.multiprocessors || 2 * tiling.shared_bytes + 1024 <= limits_.shared_bytes);
    const double load = tiling.operand_at / kL2BytesPerMicrosecond;
    const double wave = overlaps ? std::max(cost, load) + load / 4 : cost + load;
    return {tiling, kLaunchGap + kBlockStart * blocks + ceil_div(blocks, limits_.multiprocessors) * wave};
  }

  const Problem& problem_;
  const Spec& spec_;
  const Limits& limits_;
  const CellTraits traits_;
  const int element_;
  const bool forward_;
  const int operand_panels_;
};

}  // namespace

const char* name_of(Schedule schedule) { return kNames[int(schedule)]; }

Schedules schedules_named(const std::string& name) {
  if (name == "default" || name == "fastest") return kAllSchedules;
  std::string known = "default, fastest";
  for (int i = 0; i < kScheduleCount; ++i) {
    if (name == kNames[i]) return only(Schedule(i));
    known = known + ", " + kNames[i];
  }
  throw std::invalid_argument("unknown CUDA schedule '" + name + "'; choose from " + known);
}

Problem problem_of(const Layer& layer) {
  return {layer.spec, layer.sequence.steps, layer.sequence.batch, layer.allow_tf32,
          layer.saving == Saving::checkpoints};
}

Plan make_plan(const Problem& problem, Pass pass, const Limits& limits, Schedules allowed, Schedules usable) {
  return Planner(problem, pass, limits).plan(allowed, usable);
}

std::vector<Plan> ranked_plans(const Problem& problem, Pass pass, const Limits& limits, Schedules allowed) {
  return Planner(problem, pass, limits).ranked(allowed);
}

std::string describe(const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  std::string text = std::string(kNames[int(tiling.schedule)]) + ":";
  const auto add = [&](const char* name, int64_t value) {
    text = text + " " + name + "=" + std::to_string(value);
  };
  if (tiling.schedule != Schedule::stepwise) {
    add("directions", tiling.directions);
    add("teams", tiling.teams);
    add("blocks", tiling.members);
    add("rows", tiling.rows);
    add("units", tiling.units());
    add("shared_bytes", tiling.shared_bytes);
    add("tensor_cores", tiling.tensor_cores);
  }
  add("chunk_steps", plan.chunk_steps);
  add("estimated_ns", int64_t(1000 * plan.cost));
  return *plan.reason ? text + " (" + plan.reason + ")" : text;
}

}  // namespace fused_rnn::cuda
