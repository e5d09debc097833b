// fused_rnn._C: what is not a tensor op. Importing it also registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "binding/python/entries.h"
#include "cells/record.h"
#include "core/host_kernels.h"
#include "cpu/passes/passes.h"
#include "cpu/plan/plan.h"
#include "cpu/runtime/machine_limits.h"
#include "cpu/runtime/team.h"

namespace fused_rnn::binding {
namespace {

// `packed` is the precision of the layer's matrices, if those were packed beforehand.
cpu::Workload make_workload(Spec spec, int64_t steps, int64_t batch, int64_t tokens, bool training,
                            std::optional<Precision> packed, bool plain) {
  if (std::min({steps, batch, spec.input_size, spec.hidden_size}) < 1) fail("nothing to plan");
  if (packed) spec.precision = *packed;
  return {spec, steps, batch, tokens, training, packed.has_value(), plain};
}

py::dict describe(const cpu::Plan& plan) {
  using namespace py::literals;
  const auto operands = [&](const cpu::Treatment& treatment) {
    if (treatment.integers) return treatment.integers->per_word == 2 ? "int16" : "int8";
    return plan.in_bfloat16 ? "bfloat16" : "";
  };
  return py::dict("direction_teams"_a = plan.direction_teams, "row_teams"_a = plan.row_teams,
                  "unit_slices"_a = plan.unit_slices, "block_rows"_a = plan.block_rows,
                  "chunk_steps"_a = plan.chunk_steps, "pack_input"_a = int(plan.input.packing),
                  "pack_recurrent"_a = int(plan.recurrent.packing), "round_input"_a = operands(plan.input),
                  "round_recurrent"_a = operands(plan.recurrent), "across_batch"_a = plan.across_batch,
                  "cycles"_a = plan.cycles);
}

py::dict plan(const Spec& spec, int64_t steps, int64_t batch, int64_t tokens, bool training, int threads,
              std::optional<Precision> packed, bool plain) {
  return describe(cpu::make_plan(make_workload(spec, steps, batch, tokens, training, packed, plain),
                                 {std::max(threads, 1)}));
}

// Each layer's thread, the steps to a window and each layer's plan, or no threads where the layers run in
// turn.
py::tuple wavefront(const Spec& spec, int64_t steps, int64_t batch, int64_t tokens, bool training,
                    int threads, int64_t layers, std::optional<Precision> packed, bool plain) {
  const cpu::Wavefront wavefront = cpu::plan_wavefront(
      make_workload(spec, steps, batch, tokens, training, packed, plain), layers, {threads});
  py::list plans;
  for (const cpu::Plan& plan : wavefront.plans) plans.append(describe(plan));
  return py::make_tuple(wavefront.thread_of, wavefront.window_steps, plans);
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) names.push_back(set.name);
  return names;
}

void set_overrides(int instruction_set, std::optional<int> direction_teams, std::optional<int> row_teams,
                   std::optional<int> unit_slices, std::optional<bool> packed,
                   std::optional<int64_t> chunk_steps, std::optional<int64_t> block_rows,
                   std::optional<int> wavefront_threads, std::optional<bool> narrow,
                   std::optional<bool> across_batch) {
  const int64_t steps = chunk_steps.value_or(1);
  if (size_t(instruction_set) >= cpu::instruction_sets().size()) fail("no such instruction set");
  if (std::min<int64_t>({direction_teams.value_or(1), row_teams.value_or(1), unit_slices.value_or(1), steps,
                         block_rows.value_or(1)}) < 1) {
    fail("a plan's counts must be positive");
  }
  if (steps % kCheckpointSteps && kCheckpointSteps % steps)
    fail("chunk_steps must divide 8 or be a multiple of it");
  cpu::overrides() = {instruction_set, direction_teams, row_teams,         unit_slices, packed,
                      chunk_steps,     block_rows,      wavefront_threads, narrow,      across_batch};
}

constexpr HostKernels kHostKernels{
    [](const Layer& layer) { cpu::forward({&layer, 1}, 1); },
    [](const Layer& layer, const LayerGradients& gradients) { cpu::backward(layer, gradients, 1); }};

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("has_openmp") = cpu::has_openmp();
  module.attr("host_kernels") = py::capsule(&kHostKernels);
  add_tables(module);
  add_direct_calls(module);
  add_packed_matrix(module);
  add_stream(module);
  add_attribute_reading(module);
  add_program_calls(module);
  add_tape(module);
  add_surroundings(module);
  const py::arg each, packed("packed"), plain("plain");
  module.def("plan", plan, each, each, each, each, each, each, packed = py::none(), plain = true);
  module.def("wavefront", wavefront, each, each, each, each, each, each, each, packed = py::none(),
             plain = true);
  module.def("instruction_sets", instruction_set_names);
  module.def("set_overrides", set_overrides);
  module.def("peak_flops", cpu::peak_flops);
  module.def("read_bandwidth", cpu::read_bandwidth);
}

}  // namespace fused_rnn::binding
