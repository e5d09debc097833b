// The Backend of ops.h on a cuda::Device, and the planner's Python interface.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>

#include "binding/ops.h"
#include "cuda/backward.h"
#include "cuda/forward.h"

namespace fused_rnn::binding {

// For every thread, since autograd runs the backward pass on its own.
inline std::atomic<cuda::Schedules> allowed_schedules{cuda::kDefaultSchedules};

// Gpu is a cuda::Device made from the input tensor.
template <class Gpu>
class CudaBackend {
 public:
  static constexpr bool kIsCuda = true;

  explicit CudaBackend(const Tensor& input) : gpu_(input) {}

  void forward(const Layer& layer) { cuda::run_forward(gpu_, layer, allowed_schedules); }
  void backward(const Layer& layer, const LayerGradients& gradients) {
    cuda::run_backward(gpu_, layer, gradients, allowed_schedules);
  }

 private:
  Gpu gpu_;
};

inline void define_planner(pybind11::module_& module, cuda::Limits (*limits_of)(int device)) {
  module.def("allow_schedules",
             [](const std::string& name) { allowed_schedules = cuda::schedules_named(name); });
  module.def(
      "plan", [=](const Spec& spec, int64_t steps, int64_t batch, int64_t flags, bool backward, int device) {
        if (std::min({steps, batch, spec.hidden_size, spec.output_size}) < 1) fail("nothing to plan");
        const cuda::Pass pass = backward ? cuda::Pass::backward : cuda::Pass::forward;
        return describe(make_plan({spec, steps, batch, bool(flags & kAllowTf32), bool(flags & kRecompute)},
                                  pass, limits_of(device), allowed_schedules));
      });
}

}  // namespace fused_rnn::binding
