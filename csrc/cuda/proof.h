// Runs a schedule on a Sample and compares the results. Each proof waits for the device's stream.
#pragma once

#include <optional>

#include "core/host_kernels.h"
#include "cuda/plan.h"
#include "cuda/sample.h"

namespace fused_rnn::cuda {

struct Proof {
  std::string failure;                  // empty if it passed
  std::vector<Sample::Result> results;  // of stepwise, for the other schedules' proofs
};

// Against the CPU kernels in float64, in both passes if the variant saves.
Proof prove_stepwise(Device& device, const Variant& variant, const HostKernels& cpu);

// One pass against stepwise, on the tiling that is most like the plan's. Nothing, if none fits the sample.
std::optional<Proof> prove_tiles(Device& device, const Variant& variant, Pass pass, const Plan& plan,
                                 const Proof& stepwise);

}  // namespace fused_rnn::cuda
