// Chooses a schedule. A plan is a pure function of the problem and the device's limits.
#pragma once

#include <string>

#include "cuda/device.h"
#include "cuda/tiling.h"

namespace fused_rnn::cuda {

// A schedule whose blocks run across steps joins these once tools/gpu_check.sh has passed on a GPU.
constexpr Schedules kDefaultSchedules = only(Schedule::stepwise) | only(Schedule::tiled);

// Takes a schedule's name, "default", or "fastest" for all of them. Throws std::invalid_argument otherwise.
Schedules schedules_named(const std::string& name);

struct Problem {
  Spec spec;
  int64_t steps, batch;
  bool allow_tf32, recompute;
};

struct Plan {
  Tiling tiling;  // of a stepwise plan, only the schedule
  // The large products run once for each chunk of time. Both passes agree on it, whatever their schedules.
  int64_t chunk_steps = 0;
  int64_t launch_steps = 1;
  int operand_stride = 0, panel_stride = 0;  // as in StepParams
  const char* reason = "";
};

// The cheapest of the allowed schedules; of the default ones, if none of those can run the problem.
Plan make_plan(const Problem& problem, Pass pass, const Limits& limits, Schedules allowed);

// One line that starts with the schedule's name and a colon.
std::string describe(const Plan& plan);

}  // namespace fused_rnn::cuda
