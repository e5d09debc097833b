#include "cuda/proof.h"

#include <cmath>
#include <sstream>
#include <tuple>

#include "cuda/backward.h"
#include "cuda/forward.h"

namespace fused_rnn::cuda {
namespace {

using Results = std::vector<Sample::Result>;

// For any one element, as a share of its tensor's largest.
double tolerance(const Variant& variant) {
  if (variant.dtype == DType::float64) return 1e-11;
  if (variant.dtype == DType::bfloat16) return 8e-2;
  return variant.dtype == DType::float16 || variant.tf32 ? 1e-2 : 5e-5;
}

std::string compare(const Results& results, const Results& expected, const char* source,
                    const Variant& variant) {
  for (size_t r = 0; r < results.size(); ++r) {
    const std::vector<double>&values = results[r].values, &right = expected[r].values;
    double largest = 0;
    for (double value : right) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::abs(values[i] - right[i]) <= tolerance(variant) * largest) continue;
      std::ostringstream text;
      text << "element " << i << " of " << results[r].name << " is " << values[i] << ", where " << source
           << " gives " << right[i];
      return text.str();
    }
  }
  return "";
}

Results run(Device& device, const Sample& sample, const Plans& plans) {
  run_forward(device, sample.layer, plans.forward);
  if (sample.layer.saving != Saving::nothing)
    run_backward(device, sample.backward_layer, sample.gradients, plans);
  return sample.results();
}

Plans stepwise_plans(const Device& device, const Sample& sample) {
  const auto plan = [&](Pass pass) {
    return make_plan(problem_of(sample.layer), pass, device.limits(), only(Schedule::stepwise));
  };
  return {plan(Pass::forward), plan(Pass::backward)};
}

// Teams of several blocks come first, since the exchange between them is most in need of a proof. With at
// least four rows to a team, the last team is part empty.
std::optional<Plan> most_alike(const std::vector<Plan>& plans, const Plan& model) {
  const auto distance = [&](const Plan& plan) {
    return std::tuple(plan.tiling.members == 1, std::abs(plan.tiling.unit_bits - model.tiling.unit_bits),
                      std::abs(plan.tiling.rows - std::max(model.tiling.rows, 4)));
  };
  if (plans.empty()) return {};
  return std::ranges::min(plans, {}, distance);
}

// While it lives, a wait that runs out sets a flag, and leaves the device usable.
class StallFlag {
 public:
  explicit StallFlag(Device& device) : device_(device), word_(device.hold(sizeof(int))) {
    device.fill(word_.get(), 0, sizeof(int));
    device.stalled = static_cast<int*>(word_.get());
  }
  ~StallFlag() { device_.stalled = nullptr; }
  StallFlag(const StallFlag&) = delete;

  bool is_set() const {
    int value = 0;
    device_.transfer(&value, word_.get(), sizeof(int));
    return value;
  }

 private:
  Device& device_;
  const std::shared_ptr<void> word_;
};

}  // namespace

Proof prove_stepwise(Device& device, const Variant& variant, const HostKernels& cpu) {
  Variant exact = variant;
  exact.dtype = DType::float64;
  exact.tf32 = false;
  const Sample on_cpu(exact, nullptr), sample(variant, &device);
  cpu.forward(on_cpu.layer);
  if (variant.saving != Saving::nothing) cpu.backward(on_cpu.backward_layer, on_cpu.gradients);
  const Results results = run(device, sample, stepwise_plans(device, sample));
  return {compare(results, on_cpu.results(), "the CPU", variant), results};
}

// The other pass stays stepwise. After a forward pass it checks what that has saved.
std::optional<Proof> prove_tiles(Device& device, const Variant& variant, Pass pass, const Plan& plan,
                                 const Proof& stepwise) {
  const Sample sample(variant, &device);
  const std::optional<Plan> tested = most_alike(
      ranked_plans(problem_of(sample.layer), pass, device.limits(), only(plan.tiling.schedule)), plan);
  if (!tested) return {};
  Plans plans = stepwise_plans(device, sample);
  (pass == Pass::forward ? plans.forward : plans.backward) = *tested;

  const StallFlag stall(device);
  std::string fault;
  try {
    fault = compare(run(device, sample, plans), stepwise.results, "stepwise", variant);
    if (stall.is_set()) fault = "a block waited in vain for another";
  } catch (const DeviceError& error) {
    fault = error.what();
  }
  return Proof{fault.empty() ? fault : fault + ", on the plan " + describe(*tested)};
}

}  // namespace fused_rnn::cuda
