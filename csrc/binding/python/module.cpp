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

py::dict plan(const Spec& spec, int64_t steps, int64_t batch, int64_t tokens, bool training, int threads) {
  if (std::min({steps, batch, spec.input_size, spec.hidden_size, int64_t(threads)}) < 1)
    fail("nothing to plan");
  const cpu::Plan plan = cpu::make_plan({spec, steps, batch, tokens, training}, {threads});
  using namespace py::literals;
  return py::dict("direction_teams"_a = plan.direction_teams, "row_teams"_a = plan.row_teams,
                  "unit_slices"_a = plan.unit_slices, "block_rows"_a = plan.block_rows,
                  "chunk_steps"_a = plan.chunk_steps, "pack_input"_a = int(plan.pack_input),
                  "pack_recurrent"_a = int(plan.pack_recurrent), "cycles"_a = plan.cycles);
}

// Each layer's thread and the steps to a window, or no threads where the layers run in turn.
std::pair<std::vector<int>, int64_t> wavefront(const Spec& spec, int64_t steps, int64_t batch, int64_t tokens,
                                               bool training, int threads, int64_t layers) {
  const cpu::Wavefront plan = cpu::plan_wavefront({spec, steps, batch, tokens, training}, layers, {threads});
  return {plan.thread_of, plan.window_steps};
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) names.push_back(set.name);
  return names;
}

void set_overrides(int instruction_set, std::optional<int> direction_teams, std::optional<int> row_teams,
                   std::optional<int> unit_slices, std::optional<bool> packed,
                   std::optional<int64_t> chunk_steps, std::optional<int64_t> block_rows,
                   std::optional<int> wavefront_threads) {
  const int64_t steps = chunk_steps.value_or(1);
  if (size_t(instruction_set) >= cpu::instruction_sets().size()) fail("no such instruction set");
  if (std::min<int64_t>({direction_teams.value_or(1), row_teams.value_or(1), unit_slices.value_or(1), steps,
                         block_rows.value_or(1)}) < 1) {
    fail("a plan's counts must be positive");
  }
  if (steps % kCheckpointSteps && kCheckpointSteps % steps)
    fail("chunk_steps must divide 8 or be a multiple of it");
  cpu::overrides() = {instruction_set, direction_teams, row_teams,  unit_slices,
                      packed,          chunk_steps,     block_rows, wavefront_threads};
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
  add_stream(module);
  add_attribute_reading(module);
  module.def("plan", plan);
  module.def("wavefront", wavefront);
  module.def("instruction_sets", instruction_set_names);
  module.def("set_overrides", set_overrides);
  module.def("peak_flops", cpu::peak_flops);
  module.def("read_bandwidth", cpu::read_bandwidth);
}

}  // namespace fused_rnn::binding
