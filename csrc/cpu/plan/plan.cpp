#include "cpu/plan/plan.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "cells/record.h"
#include "cpu/runtime/team.h"

namespace fused_rnn::cpu {
namespace {

// Costs in cycles and bandwidths in bytes per cycle and core, measured on Zen 5. Only their ratios matter.
constexpr double kStartThreads = 12000, kBarrier = 1500, kSharedLine = 10, kActivation = 10, kStep = 150;
constexpr double kNeighbourRows = 600;  // a step: prefetchers take lines from the next team's rows
constexpr double kL1Bandwidth = 110, kL2Bandwidth = 52, kL3Bandwidth = 26, kMemoryBandwidth = 10;
constexpr double kL3Bytes = 18e6;
constexpr double kRoundVector = 4, kRoundBlock = 60, kTransposeVector = 6;
constexpr int64_t kMostBlockRows = 96;
// By row, a weight gradient's product is only as deep as the chunk is long. So blocks are long and narrow.
constexpr int64_t kMostBlockRowsApart = 16, kChunkStepsApart = 128;
// A narrow product must promise this share of float32's time. A short row has too few values to show an
// outlier.
constexpr double kWorthRounding = 0.9, kShortestInt16Depth = 48;

double l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 1 << 20;
}

// Reading the same bytes again and again, in alternating order, while `threads` - 1 others do likewise.
double reread_cycles(double bytes, int threads) {
  const double to_l1 = std::min(bytes, 32e3), to_l2 = std::min(bytes, 0.8 * l2_bytes());
  const double to_l3 = std::clamp(kL3Bytes / threads, to_l2, bytes);
  return to_l1 / kL1Bandwidth + (to_l2 - to_l1) / kL2Bandwidth + (to_l3 - to_l2) / kL3Bandwidth +
         (bytes - to_l3) / kMemoryBandwidth;
}

class Planner {
 public:
  Planner(const Workload& workload, const Overrides& forced, bool in_bfloat16 = false)
      : workload_(workload),
        spec_(workload.spec),
        forced_(forced),
        instruction_set_(instruction_sets()[forced.instruction_set]),
        in_bfloat16_(in_bfloat16),
        kernels_(*instruction_set_.kernels(in_bfloat16 ? DType::bfloat16 : spec_.dtype).matrix),
        integers_(spec_.precision == Precision::full || in_bfloat16
                      ? nullptr
                      : instruction_set_.integers(spec_.precision == Precision::int8 ? Precision::int8
                                                                                     : Precision::tf32)),
        traits_(traits_of(spec_)),
        gates_(traits_.gates) {}

  Plan with_split(int direction_teams, int row_teams, int slices) const {
    Plan plan{&instruction_set_, direction_teams, row_teams, slices};
    plan.in_bfloat16 = in_bfloat16_;
    const int64_t hidden = spec_.hidden_size, rows = ceil_div(workload_.batch, row_teams);
    const int64_t units = std::min(hidden, ceil_div(ceil_div(hidden, kSliceUnits), slices) * kSliceUnits);
    const int64_t columns = round_up(gates_ * units, kernels_.lanes);
    const int64_t widest_block = workload_.by_row ? kMostBlockRowsApart : kMostBlockRows;
    const int64_t blocks = ceil_div(rows, widest_block);
    const int64_t even_rows = round_up(ceil_div(rows, blocks), kernels_.tile_rows);
    // The team with the short rows of a ragged batch has more of them.
    const bool ragged = workload_.tokens < workload_.steps * workload_.batch;
    const int64_t most_rows = ragged ? std::min(2 * rows, workload_.batch) : rows;
    plan.block_rows = std::min(most_rows, forced_.block_rows.value_or(ragged ? widest_block : even_rows));
    plan.chunk_steps = forced_.chunk_steps.value_or(chunk_steps(plan.block_rows, columns));

    const double tokens = double(workload_.tokens) * rows / workload_.batch, steps = workload_.steps * blocks;
    const double chunks = ceil_div(workload_.steps, plan.chunk_steps) * blocks;
    const int threads = plan.threads();
    const double depth = spec_.output_size * (1 + spec_.projection / double(gates_));
    double cycles =
        products({double(spec_.input_size), double(columns), tokens, chunks, threads}, plan.input) +
        products({depth, double(columns), tokens, steps, threads}, plan.recurrent) +
        tokens * (gates_ + 1) * ceil_div(units, kernels_.lanes) * kActivation + steps * kStep;
    if (in_bfloat16_)
      cycles += tokens * (spec_.input_size + depth) / kernels_.lanes * kRoundVector / 2 + steps * kStep;
    const double meetings = steps * (1 + spec_.projection + 2 * spec_.layer_norm +
                                     (traits_.link == Link::product) + workload_.more_meetings);
    const double shared_lines =
        tokens * spec_.output_size * size_of(kernels_.operand) / 64 * (slices - 1) / slices;
    double waiting = slices > 1 ? meetings * kBarrier + shared_lines * kSharedLine : 0;
    if (row_teams > 1) waiting += steps * kNeighbourRows;
    const double streamed = spec_.input_size + spec_.output_size + workload_.training * (gates_ + 2) * units;
    plan.prefetch = tokens * streamed * size_of(spec_.dtype) > l2_bytes();
    if (workload_.training) {
      const double gradient_bytes = (spec_.input_size + depth) * columns * size_of(real_of(spec_.dtype));
      cycles = 3 * cycles + chunks * reread_cycles(gradient_bytes, threads) / 4;
      waiting = 3 * waiting + 2 * gates_ * shared_lines * kSharedLine;
      if (row_teams > 1 && !workload_.by_row)
        waiting += kStartThreads + 2 * gradient_bytes / kL3Bandwidth;  // their sum
    }
    plan.cycles = (cycles + waiting) * spec_.directions / direction_teams;
    // Every team packs its own copy of the weights. In inference large copies would rival the output's size.
    const double weight_bytes = (spec_.input_size + depth) * columns * size_of(kernels_.operand);
    if (row_teams > 1 && !workload_.training && !workload_.packed && weight_bytes > 4 * l2_bytes())
      plan.cycles *= 1.05;
    if (threads > 1) plan.cycles += kStartThreads * (1 + workload_.training);
    return plan;
  }

  int64_t lanes() const { return kernels_.lanes; }

  bool allows_across_batch() const {
    return workload_.plain && !workload_.packed && workload_.tokens == workload_.steps * workload_.batch &&
           spec_.dtype == real_of(spec_.dtype) && !(spec_.options() & ~kBias) && traits_.link == Link::none &&
           !in_bfloat16_ && !workload_.by_row;
  }

  Plan across_batch(int direction_teams, int row_teams) const {
    Plan plan{&instruction_set_, direction_teams, row_teams, 1};
    plan.across_batch = true;
    const int64_t rows = ceil_div(workload_.batch, row_teams), lanes = kernels_.lanes,
                  hidden = spec_.hidden_size;
    const int64_t operands = spec_.input_size + hidden + 2,
                  kept = workload_.training * (traits_.kept + traits_.states) * hidden;
    // A block's buffers fit the first cache.
    const int64_t most = std::clamp<int64_t>(6144 / (operands + 2 * gates_ * hidden + kept) / 48, 1, 8) * 48;
    const int64_t blocks = ceil_div(rows, most);
    plan.block_rows = std::min(rows, forced_.block_rows.value_or(round_up(ceil_div(rows, blocks), lanes)));
    plan.chunk_steps = forced_.chunk_steps.value_or(ceil_div(384, plan.block_rows));
    const double vector = (operands + 8) * gates_ * hidden / 2.0 + (gates_ + 1) * hidden * kActivation +
                          (operands + kept / 2.0) * kTransposeVector;
    plan.cycles = workload_.steps * (ceil_div(rows, lanes) * vector + blocks * 3 * kStep) +
                  10 * operands * gates_ * hidden;
    plan.prefetch = double(workload_.steps) * rows * (operands + kept) * size_of(spec_.dtype) > l2_bytes();
    plan.cycles *= (1 + 2 * workload_.training) * spec_.directions / direction_teams;
    if (plan.threads() > 1) plan.cycles += kStartThreads * (1 + 2 * workload_.training);
    return plan;
  }

 private:
  // Enough tokens to pay for a pass over the weights, and few enough to leave the cache to them.
  int64_t chunk_steps(int64_t rows, int64_t columns) const {
    if (workload_.by_row) return kChunkStepsApart;
    const double weight_bytes =
        double(spec_.input_size + spec_.output_size) * columns * size_of(kernels_.operand);
    int64_t tokens = integers_ && weight_bytes <= 4 * l2_bytes() ? 128
                     : weight_bytes > l2_bytes() / 2             ? 256
                                                                 : 64;
    // A few units on a very wide input: it is the chunk's inputs that would leave the cache.
    if (workload_.training && columns <= 2 * kernels_.lanes && spec_.input_size > kWideInput)
      tokens = std::clamp<int64_t>(l2_bytes() / 8 / spec_.input_size, 8, 64);
    const int64_t steps = ceil_div(tokens, rows);
    return steps <= 2 ? steps : steps <= 5 ? 4 : round_up(steps - 2, kCheckpointSteps);
  }

  struct Products {
    double depth, columns;
    double tokens, uses;  // the rows of all the products with one matrix, and their number
    int threads;
  };
  static double overlapped(double a, double b) { return std::max(a, b) + 0.1 * std::min(a, b); }

  // Decides how to treat the matrix, and returns the cycles.
  double products(const Products& work, Treatment& treatment) const {
    const double in_reals = real_products(work, treatment.packing);
    if (!integers_) return in_reals;
    const double in_integers = integer_products(work);
    if (spec_.precision != Precision::int8 &&
        !forced_.narrow.value_or(work.depth >= kShortestInt16Depth &&
                                 in_integers < kWorthRounding * in_reals))
      return in_reals;
    treatment = {workload_.packed ? Packing::beforehand : Packing::whole, integers_};
    return in_integers;
  }

  double real_products(const Products& work, Packing& packing) const {
    const auto [depth, columns, tokens, uses, threads] = work;
    const double bytes = depth * columns * size_of(kernels_.operand);
    const double arithmetic = tokens * depth * columns / (2 * kernels_.lanes * kernels_.per_word);
    const double reading = reread_cycles(bytes, threads);
    if (workload_.packed) return packing = Packing::beforehand, overlapped(arithmetic, uses * reading);
    const bool once = uses == 1 && bytes > 2 * l2_bytes();
    // Both the source and the copy pass through the cache.
    const double source = in_bfloat16_ ? 2 * bytes : bytes;
    const double through_cache = once ? 0 : 0.5 * reread_cycles(source + bytes, threads);
    const double packed = overlapped(arithmetic, uses * reading) + (source / 24 + through_cache);
    // In place, each result costs a sum across lanes, and the reads are several streams in place of one.
    // Nor is a vector's spare room paid for, which counts where a few columns are very deep.
    const int64_t used = round_up(gates_ * spec_.hidden_size, 4);
    const double share = used <= kFewColumns && depth >= 256 ? used / columns : 1;
    const double lying = share * overlapped(1.12 * arithmetic + 0.9 * tokens * columns,
                                            1.3 * uses * reread_cycles(source, threads));
    const bool pack = forced_.packed.value_or(packed < lying && !workload_.narrow_weights);
    packing = !pack ? Packing::none : once ? Packing::by_panel : Packing::whole;
    return pack ? packed : lying;
  }

  double integer_products(const Products& work) const {
    const auto [depth, columns, tokens, uses, threads] = work;
    const double lanes = kernels_.lanes, blocks = std::ceil(depth / integers_->longest_block);
    const double arithmetic = tokens * columns / lanes * (depth / (2 * integers_->speedup) + 2 * blocks);
    const double reading = reread_cycles(depth * columns * 4 / integers_->per_word, threads);
    const double rounding_a_row = kRoundVector * depth / lanes + kRoundBlock * blocks;
    // Backward, it is the adjoints that are rounded: a row of all the gates, for each of its two products.
    const double rounding =
        tokens * (rounding_a_row + workload_.training * kRoundVector / 2 * columns / lanes);
    const double packing =
        workload_.packed ? 0
                         : columns * 1.5 * rounding_a_row + 1.5 * reread_cycles(4 * depth * columns, threads);
    return overlapped(arithmetic, uses * reading) + rounding + uses * kRoundBlock + packing;
  }

  const Workload& workload_;
  const Spec& spec_;
  const Overrides& forced_;
  const InstructionSet& instruction_set_;
  const bool in_bfloat16_;
  const MatrixKernels& kernels_;
  const IntegerKernels* const integers_;
  const CellTraits traits_;
  const int gates_;
};

// Where the processor lacks bfloat16 products, that precision gets int16 ones.
Planner planner_for(const Workload& workload, const Overrides& forced) {
  const Planner plain(workload, forced);
  if (workload.spec.precision != Precision::bfloat16 || !rounds_float_weights()) return plain;
  Workload full = workload;
  full.spec.precision = Precision::full;
  const Planner narrow(workload, forced, true);
  const double in_float32 = Planner(full, forced).with_split(1, 1, 1).cycles;
  // Over a few tokens the time goes into reading float32 weights, and rounding them only adds to it.
  const bool gains = workload.tokens >= 12 && narrow.with_split(1, 1, 1).cycles < kWorthRounding * in_float32;
  return forced.narrow.value_or(gains) ? narrow : plain;
}

}  // namespace

Overrides& overrides() {
  static Overrides current;
  return current;
}

const InstructionSet& current_instruction_set() { return instruction_sets()[overrides().instruction_set]; }

Kernels current_kernels(DType dtype) { return current_instruction_set().kernels(dtype); }

bool rounds_float_weights() { return current_kernels(DType::bfloat16).matrix->operand == DType::bfloat16; }

Plan make_plan(const Workload& workload, Threads threads) {
  const Overrides& forced = overrides();
  const Planner planner = planner_for(workload, forced);
  const int directions = workload.spec.directions;
  if (forced.direction_teams || forced.row_teams || forced.unit_slices) {
    const int direction_teams = std::min(forced.direction_teams.value_or(1), directions);
    const int row_teams = std::min<int64_t>(forced.row_teams.value_or(1), workload.batch);
    const Plan plan = forced.across_batch == true && planner.allows_across_batch()
                          ? planner.across_batch(direction_teams, row_teams)
                          : planner.with_split(direction_teams, row_teams, forced.unit_slices.value_or(1));
    if (plan.threads() <= threads.granted) return plan;
  }

  Plan best = planner.with_split(1, 1, 1);
  int most = std::min<double>(std::min(threads.pool_size, threads.granted), best.cycles / kStartThreads);
  if (most > 1) most = std::min(most, available_cores());
  const int most_slices = std::min<int64_t>(most, ceil_div(workload.spec.hidden_size, kSliceUnits));
  for (int direction_teams = 1; direction_teams <= directions; ++direction_teams) {
    for (int slices = 1; slices <= most_slices && direction_teams * slices <= most; ++slices) {
      const int most_teams = std::min<int64_t>(most / (direction_teams * slices), workload.batch);
      // Fewer teams can win where each brings a copy of the weights and their gradients.
      for (int row_teams = most_teams; row_teams >= 1 && row_teams >= most_teams / 4; row_teams /= 2) {
        if (direction_teams * slices * row_teams == 1) continue;
        const Plan plan = planner.with_split(direction_teams, row_teams, slices);
        if (plan.cycles < best.cycles) best = plan;
      }
    }
  }
  // With more units the transpositions cost what the full vectors gain, and in training the records' do too.
  const bool is_tiny = workload.spec.hidden_size * (workload.training ? 4 : 2) <= planner.lanes() &&
                       workload.batch >= 16 && workload.tokens >= 1024;
  if (!forced.across_batch.value_or(is_tiny) || !planner.allows_across_batch()) return best;
  Plan across = planner.across_batch(1, 1);
  for (int direction_teams = 1; direction_teams <= std::min(directions, most); ++direction_teams) {
    const Plan plan = planner.across_batch(
        direction_teams, std::clamp<int64_t>(workload.batch / 16, 1, most / direction_teams));
    if (plan.cycles < across.cycles) across = plan;
  }
  return forced.across_batch || across.cycles < best.cycles ? across : best;
}

Wavefront plan_wavefront(const Workload& workload, int64_t layers, Threads threads) {
  Overrides forced = overrides();
  const int64_t most =
      std::min<int64_t>({layers, threads.granted, forced.wavefront_threads.value_or(threads.pool_size)});
  if (most < 2 || workload.training || workload.spec.directions > 1 || workload.batch > kMostBlockRows)
    return {};
  const bool split_is_forced = forced.direction_teams || forced.row_teams || forced.unit_slices;
  if (!forced.wavefront_threads && (split_is_forced || workload.steps < 2 * kCheckpointSteps)) return {};

  Workload upper = workload;
  upper.spec.input_size = workload.spec.output_size;
  // Short windows fill the pipeline sooner.
  const int64_t natural_steps = planner_for(upper, forced).with_split(1, 1, 1).chunk_steps;
  forced.chunk_steps =
      std::min(natural_steps, round_up(ceil_div(workload.steps, 8 * most), kCheckpointSteps));
  forced.block_rows = workload.batch;
  Wavefront wavefront{.window_steps = *forced.chunk_steps};
  wavefront.plans.assign(layers, planner_for(upper, forced).with_split(1, 1, 1));
  wavefront.plans[0] = planner_for(workload, forced).with_split(1, 1, 1);
  const double total = wavefront.plans[0].cycles + (layers - 1) * wavefront.plans[1].cycles;
  if (!forced.wavefront_threads && total < 4 * kStartThreads) return {};

  const int64_t parts = forced.wavefront_threads ? most : std::min<int64_t>(most, available_cores());
  double before = 0, own = 0, slowest = 0;
  for (int last_part = -1; const Plan& plan : wavefront.plans) {
    const int part = parts * (before + plan.cycles / 2) / total;
    if (part != last_part) ++wavefront.threads, own = 0, last_part = part;
    wavefront.thread_of.push_back(wavefront.threads - 1);
    before += plan.cycles, own += plan.cycles, slowest = std::max(slowest, own);
  }
  const double windows = ceil_div(workload.steps, wavefront.window_steps),
               ticks = windows + wavefront.threads - 1;
  const double handed_over = workload.tokens * upper.spec.input_size * size_of(upper.spec.dtype) / 64.0;
  const double cycles = ticks * (slowest / windows + kBarrier) + handed_over * kSharedLine + kStartThreads;
  const double in_turn =
      make_plan(workload, threads).cycles + (layers - 1) * make_plan(upper, threads).cycles;
  return forced.wavefront_threads || cycles < in_turn ? wavefront : Wavefront{};
}

}  // namespace fused_rnn::cpu
