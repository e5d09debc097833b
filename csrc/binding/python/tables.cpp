// Hands Python the tables of cells/ and the ops' flags, so that none of them stands twice.
#include <pybind11/stl.h>

#include "binding/python/entries.h"
#include "binding/stack.h"
#include "core/program.h"

namespace fused_rnn::binding {
namespace {

using namespace py::literals;

// Every weight that some variant of the cell can have.
template <class... Variants>
py::list weights_of(const CellRow<Variants...>& cell, const CellTraits& traits) {
  py::list weights;
  for (const WeightRow& row : kWeights) {
    if (!(row.belongs_to(cell.options | kBias, Variants::traits) || ...)) continue;
    std::vector<std::pair<int, int>> axes;
    for (const Extent& extent : std::span(row.extents, row.axes))
      axes.emplace_back(extent.multiple(traits), extent.size);
    weights.append(
        py::dict("stem"_a = row.name, "option"_a = row.option, "axes"_a = py::tuple(py::cast(axes))));
  }
  return weights;
}

// A record or a checkpoint's row: its bytes, its runs of like values, and where layer norm's scales begin.
py::dict saved_row(const Spec& spec, bool recompute, bool is_cuda) {
  const CellTraits traits = traits_of(spec);
  py::list runs;
  const auto add = [&](int64_t offset, int64_t count, int64_t width, int64_t element) {
    for (int64_t end = offset + width * element; count-- > 0; offset = end, end += width * element)
      runs.append(py::dict("begin"_a = offset, "end"_a = end, "itemsize"_a = element));
  };
  const RecordFormat format = is_cuda ? cuda_record(spec.dtype) : cpu_record(spec.dtype);
  if (!recompute) {
    const RecordLayout record = record_layout(spec, traits, format, add);
    return py::dict("bytes"_a = record.size, "runs"_a = runs, "scales"_a = record.scales);
  }
  for (int s = 0; s < traits.states; ++s)
    add(s * spec.output_size * format.real, 1, spec.width_of(s), format.real);
  const int64_t bytes = checkpoint_width(spec, traits) * format.real;
  return py::dict("bytes"_a = bytes, "runs"_a = runs, "scales"_a = bytes);
}

}  // namespace

void add_tables(py::module_& module) {
  py::dict cells;
  for_cells([&](int number, const auto& row) {
    const CellTraits traits = traits_of({.cell = number});
    cells[py::int_(number)] =
        py::dict("name"_a = row.name, "family"_a = row.family, "options"_a = row.options,
                 "gates"_a = traits.gates, "states"_a = traits.states, "weights"_a = weights_of(row, traits));
  });
  module.attr("cells") = cells;
  const std::pair<const char*, int64_t> constants[] = {{"BIAS", kBias},
                                                       {"BIDIRECTIONAL", kBidirectional},
                                                       {"PROJECTION", kProjection},
                                                       {"PEEPHOLES", kPeepholes},
                                                       {"LAYER_NORM", kLayerNorm},
                                                       {"SAVE", kSave},
                                                       {"RECOMPUTE", kRecompute},
                                                       {"RETURN_STATES", kReturnStates},
                                                       {"ALLOW_TF32", kAllowTf32},
                                                       {"CPU_TF32", kCpuTf32},
                                                       {"CPU_BFLOAT16", kCpuBfloat16},
                                                       {"BY_ROW", kByRow},
                                                       {"SINGLE_STEP", kSingleStep},
                                                       {"BATCH_FIRST", kBatchFirst},
                                                       {"MOST_STATES", kMostStates},
                                                       {"CHECKPOINT_STEPS", kCheckpointSteps},
                                                       {"SEAL_BYTES", sizeof kSeal},
                                                       {"MOST_INSTRUCTIONS", program::kMostInstructions}};
  for (const auto& [name, value] : constants) module.attr(name) = value;

#define FUSED_NAME(name, operands, value) #name,
  module.attr("lane_ops") = std::vector<std::string>{FUSED_LANE_OPS(FUSED_NAME)};
#undef FUSED_NAME

  py::enum_<DType> dtypes(module, "DType");
  for (int i = 0; i < int(Element::int64); ++i) dtypes.value(kElementNames[i], DType(i));
  py::enum_<Precision>(module, "Precision")
      .value("float32", Precision::full)
      .value("tf32", Precision::tf32)
      .value("bfloat16", Precision::bfloat16)
      .value("int8", Precision::int8);
  py::class_<Spec>(module, "Spec").def(py::init(&make_spec));
  module.def("saved_row", saved_row);
}

}  // namespace fused_rnn::binding
