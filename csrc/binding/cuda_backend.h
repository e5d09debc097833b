// The Backend of ops.h on a cuda::Device, and the scheduler's Python interface. Proofs and timings happen in
// here, below the dispatcher, so every route to the ops gets them and no mode or hook sees them.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>

#include "binding/ops.h"
#include "cuda/program_loop.h"
#include "cuda/scheduler.h"

namespace fused_rnn::binding {

// For every thread, since autograd runs the backward pass on its own.
inline std::atomic<cuda::Schedules> allowed_schedules{cuda::kAllSchedules};

// Set once, as the module loads.
inline const HostKernels* host_kernels;
inline pybind11::handle torch_module;

// The stable ABI shows neither flag, and a compiled graph's arguments would not follow them.
inline bool wants_timed_plans() {
  const pybind11::gil_scoped_acquire gil;
  return pybind11::bool_(torch_module.attr("backends").attr("cudnn").attr("benchmark")) &&
         !pybind11::bool_(torch_module.attr("are_deterministic_algorithms_enabled")());
}

inline void warn(const std::string& message) {
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1)) throw pybind11::error_already_set();
}

// A single step leaves nothing to choose, and so does not wait for the GIL.
inline cuda::Settings current_settings(int64_t steps) {
  return {allowed_schedules, steps > 1 && wants_timed_plans(), *host_kernels, warn};
}

// Gpu is a cuda::Device made from its index. It also has `static cuda::Scheduler& scheduler(int index)`.
template <class Gpu>
class CudaBackend {
 public:
  static constexpr bool kIsCuda = true;

  explicit CudaBackend(const Tensor& input)
      : gpu_(input.get_device_index()), scheduler_(Gpu::scheduler(input.get_device_index())) {}

  void forward(const Layer& layer) { scheduler_.forward(gpu_, layer, settings(layer)); }
  void backward(const Layer& layer, const LayerGradients& gradients) {
    scheduler_.backward(gpu_, layer, gradients, settings(layer));
  }
  void run(const program::Program& program) { cuda::run_program(gpu_, program); }

 private:
  const cuda::Settings& settings(const Layer& layer) {
    return settings_ ? *settings_ : settings_.emplace(current_settings(layer.sequence.steps));
  }

  Gpu gpu_;
  cuda::Scheduler& scheduler_;
  std::optional<cuda::Settings> settings_;
};

template <class Gpu>
void define_scheduler(pybind11::module_& module) {
  torch_module = pybind11::module_::import("torch").release();
  host_kernels = pybind11::capsule(pybind11::module_::import("fused_rnn._C").attr("host_kernels"));

  module.def("allow_schedules",
             [](const std::string& name) { allowed_schedules = cuda::schedules_named(name); });
  module.def("plan", [](const Spec& spec, int64_t steps, int64_t batch, int64_t flags, bool backward,
                        int device) {
    if (std::min({steps, batch, spec.hidden_size, spec.output_size}) < 1) fail("nothing to plan");
    const cuda::Plan plan = Gpu::scheduler(device).expected_plan(
        {spec, steps, batch, bool(flags & kAllowTf32), bool(flags & kRecompute)},
        backward ? cuda::Pass::backward : cuda::Pass::forward, Gpu(device).limits(), current_settings(steps));
    return describe(plan);
  });
  module.def("verdict", [](int device, int schedule) {
    if (unsigned(schedule) >= cuda::kScheduleCount) fail("no such schedule");
    const cuda::Verdict verdict = Gpu::scheduler(device).verdict(cuda::Schedule(schedule));
    return std::pair(verdict.proofs_passed, verdict.failure);
  });
}

}  // namespace fused_rnn::binding
