// Chooses a schedule. A plan is a pure function of the problem and the device's limits.
#pragma once

#include <string>
#include <vector>

#include "cuda/device.h"
#include "cuda/tiling.h"

namespace fused_rnn::cuda {

constexpr Schedules kAllSchedules = (1u << kScheduleCount) - 1;

const char* name_of(Schedule schedule);
// Takes a schedule's name, or "default" or "fastest" for all of them. Throws std::invalid_argument otherwise.
Schedules schedules_named(const std::string& name);

struct Problem {
  Spec spec;
  int64_t steps, batch;
  bool allow_tf32, recompute;
};

Problem problem_of(const Layer& layer);

struct Plan {
  Tiling tiling;  // of a stepwise plan, only the schedule
  // The large products run once for each chunk of time. Both passes agree on it, whatever their schedules.
  int64_t chunk_steps = 0;
  int64_t launch_steps = 1;
  int operand_stride = 0, panel_stride = 0;  // as in StepParams
  double cost = 0;                           // estimated microseconds for a step
  const char* reason = "";
};

// A backward pass needs the forward plan only to recompute.
struct Plans {
  Plan forward, backward;
};

// The cheapest of the schedules that are both allowed and usable. If none of those can run the problem, it is
// stepwise or tiled, whose blocks never wait for each other. Stepwise must be usable.
Plan make_plan(const Problem& problem, Pass pass, const Limits& limits, Schedules allowed,
               Schedules usable = kAllSchedules);

// Every plan of the allowed schedules that fits, the cheapest first.
std::vector<Plan> ranked_plans(const Problem& problem, Pass pass, const Limits& limits, Schedules allowed);

// One line that starts with the schedule's name and a colon.
std::string describe(const Plan& plan);

}  // namespace fused_rnn::cuda
