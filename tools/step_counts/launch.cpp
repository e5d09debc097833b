// Prints the plan for a plain float16 LSTM's training on an H100, and the tile kernel's parameters in hex.
// They hold all that steers the kernel. A pointer only says that its buffer is there.
//
// launch SCHEDULE HIDDEN BATCH forward|backward STEPS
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
  if (count != 6) return 2;
  const int hidden = std::stoi(arguments[2]), steps = std::stoi(arguments[5]);
  const Pass pass = arguments[4] == std::string("forward") ? Pass::forward : Pass::backward;
  const Spec spec{CellKind::lstm, DType::float16, 1, hidden, hidden, hidden, true};
  const Problem problem{spec, kSequenceSteps, std::stoi(arguments[3])};
  Limits h100{.architecture = 90, .multiprocessors = 132, .shared_bytes = 227 << 10, .cooperative = true};
  for (int size = 1; size <= kMaxClusterSize; ++size) h100.clusters[size] = 120 / size;
  const Plan plan = make_plan(problem, pass, h100, schedules_named(arguments[1]));
  if (pass == Pass::forward) {
    ForwardParams p;
    p.tracks[0].output = {present, 2 * hidden};
    print(p, problem, plan, steps);
  } else {
    BackwardParams p;
    p.tracks[0].d_output.data = present;
    print(p, problem, plan, steps);
  }
}
