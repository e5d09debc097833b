// Prints the plan for a plain layer's training on an H100, and the tile kernel's parameters in hex.
// They hold all that steers the kernel. A pointer only says that its buffer is there.
//
// launch CELL DTYPE SCHEDULE HIDDEN BATCH forward|backward STEPS
#include <cstdio>
#include <string>

#include "cuda/params.h"
#include "cuda/plan.h"

using namespace fused_rnn;
using namespace fused_rnn::cuda;

constexpr int kSequenceSteps = 100;
char present[1];

template <class Params>
void print(Params p, const Problem& problem, const Plan& plan, int steps) {
  p.timeline.sequence = {.steps = kSequenceSteps, .batch = problem.batch};
  p.record = record_layout(problem.spec, traits_of(problem.spec), cuda_record(problem.spec.dtype));
  p.step = kSequenceSteps / 2;
  p.steps = steps;
  p.hidden = p.outputs = int(problem.spec.hidden_size);
  p.operand_stride = plan.operand_stride;
  p.tiling = plan.tiling;
  p.tracks[0].tokens = int(kSequenceSteps * problem.batch);
  p.tracks[0].records = {present, int(p.record.size)};
  std::printf("%s\n", describe(plan).c_str());
  for (size_t i = 0; i < sizeof p; ++i) std::printf("%02x", reinterpret_cast<const unsigned char*>(&p)[i]);
}

int main(int count, char** arguments) {
  if (count != 8) return 2;
  const std::string cell = arguments[1], dtype = arguments[2];
  const int hidden = std::stoi(arguments[4]), steps = std::stoi(arguments[7]);
  const Pass pass = arguments[6] == std::string("forward") ? Pass::forward : Pass::backward;
  Spec spec{.dtype = dtype == "float16"    ? DType::float16
                     : dtype == "bfloat16" ? DType::bfloat16
                                           : DType::float32,
            .directions = 1,
            .input_size = hidden,
            .hidden_size = hidden,
            .output_size = hidden,
            .bias = true};
  for_cells([&](int number, const auto& row) {
    if (row.name == cell) spec.cell = number;
  });
  const Problem problem{spec, kSequenceSteps, std::stoi(arguments[5]), /*allow_tf32=*/true};
  Limits h100{.architecture = 90, .multiprocessors = 132, .shared_bytes = 227 << 10, .cooperative = true};
  for (int size = 1; size <= kMaxClusterSize; ++size) h100.clusters[size] = 120 / size;
  const Plan plan = make_plan(problem, pass, h100, schedules_named(arguments[3]));
  if (pass == Pass::forward) {
    ForwardParams p;
    p.tracks[0].output = {present, hidden * int(size_of(spec.dtype))};
    print(p, problem, plan, steps);
  } else {
    print(BackwardParams{}, problem, plan, steps);
  }
}
