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
  bool packed_once = false;     // the packed weights outlive the call, as in a Stream
  bool narrow_weights = false;  // bfloat16 weights, which packing would widen
};

struct Plan {
  const InstructionSet* instruction_set;
  // Teams work on their own direction and rows, and never wait for each other. A team's threads each take
  // a slice of the hidden units, and meet at every step.
  int direction_teams, row_teams, unit_slices;
  int64_t block_rows;   // rows that a team takes through the whole sequence together
  int64_t chunk_steps;  // steps per input product and weight gradient: divides, or is a multiple of, 8
  Packing pack_input, pack_recurrent;
  bool prefetch;  // the sequence is too large to stay in the cache
  double cycles;  // the estimate that chose this plan

  int threads() const { return direction_teams * row_teams * unit_slices; }
};

// For tests and tuning. Process-wide.
struct Overrides {
  int instruction_set = 0;  // an index into instruction_sets()
  std::optional<int> direction_teams, row_teams, unit_slices;
  std::optional<bool> packed;
  std::optional<int64_t> chunk_steps, block_rows;
  std::optional<int> wavefront_threads;
};
Overrides& overrides();
Kernels current_kernels(DType dtype);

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

// The hidden units of one slice are a multiple of this, so slices share no cache line.
constexpr int64_t kSliceUnits = 16;

}  // namespace fused_rnn::cpu
