// How one layer's work is cut up. A plan is a pure function of the workload, the machine and the overrides.
#pragma once

#include <optional>
#include <vector>

#include "cpu/products/matrix.h"
#include "cpu/runtime/instruction_set.h"

namespace fused_rnn::cpu {

struct Workload {
  Spec spec;
  int64_t steps, batch, tokens;  // real tokens, without padding
  bool training = false;
  bool packed = false;          // the matrices were packed beforehand
  bool plain = false;           // no reset, zoneout, recurrent dropout or checkpoints
  bool narrow_weights = false;  // bfloat16 weights, which packing would widen
  int more_meetings = 0;        // of a team's threads at each step, besides those that the spec implies
  bool by_row = false;          // a backward pass that keeps the rows' weight gradients apart

  static Workload of(const Layer& layer, int64_t tokens) {
    return {layer.spec,
            layer.sequence.steps,
            layer.sequence.batch,
            tokens,
            layer.saving != Saving::nothing,
            layer.directions[0].packed[kWeightHh] != nullptr,
            !layer.sequence.reset && layer.zoneout == 0 && !layer.directions[0].dropout_mask &&
                layer.saving != Saving::checkpoints};
  }
};

// How a weight's products run, in both passes.
struct Treatment {
  Packing packing;
  const IntegerKernels* integers = nullptr;
};

struct Plan {
  const InstructionSet* instruction_set;
  // Teams work on their own direction and rows, and never wait for each other. A team's threads each take
  // a slice of the hidden units, and meet at every step.
  int direction_teams, row_teams, unit_slices;
  int64_t block_rows;   // rows that a team takes through the whole sequence together
  int64_t chunk_steps;  // steps per input product and weight gradient: divides, or is a multiple of, 8
  Treatment input, recurrent;
  bool in_bfloat16;   // a float32 layer rounds every product's operands
  bool across_batch;  // a vector holds one unit of several rows: see passes/across_batch.h
  bool prefetch;      // the sequence is too large to stay in the cache
  double cycles;      // the estimate that chose this plan

  int threads() const { return direction_teams * row_teams * unit_slices; }
  Kernels kernels(DType dtype) const {
    return instruction_set->kernels(in_bfloat16 ? DType::bfloat16 : dtype);
  }
};

// For tests and tuning. Process-wide.
struct Overrides {
  int instruction_set = 0;  // an index into instruction_sets()
  std::optional<int> direction_teams, row_teams, unit_slices;
  std::optional<bool> packed;
  std::optional<int64_t> chunk_steps, block_rows;
  std::optional<int> wavefront_threads;
  std::optional<bool> narrow;        // whether to round as the layer's precision allows, whatever it gains
  std::optional<bool> across_batch;  // where the layer allows it
};
Overrides& overrides();
const InstructionSet& current_instruction_set();
Kernels current_kernels(DType dtype);
// Whether there are bfloat16 products, which can round float32 weights as they read them.
bool rounds_float_weights();

struct Threads {
  int pool_size;          // torch's setting
  int granted = 1 << 30;  // what OpenMP turned out to give, which binds even the overrides
};

Plan make_plan(const Workload& workload, Threads threads);

// Inference over a stack with a thread for each run of layers, each a window of steps behind the one below.
// It needs no barrier at each step, so it suits few rows of few units.
struct Wavefront {
  int threads = 0;  // 0 where it would not pay
  int64_t window_steps;
  std::vector<Plan> plans;     // for each layer
  std::vector<int> thread_of;  // for each layer
};

// `workload` is the first layer's.
Wavefront plan_wavefront(const Workload& workload, int64_t layers, Threads threads);

// A product with no more columns than this is bound by reading its left operand.
constexpr int64_t kFewColumns = 8;
// A few dozen inputs of more than this width fill the second cache.
constexpr int64_t kWideInput = 2048;

}  // namespace fused_rnn::cpu
