#include "cpu/channels_first.h"

#include "cpu/share.h"

namespace fused_rnn::cpu {

const Layer& with_units_adjacent(const Layer& layer, Arena& arena, int threads, int pool_size) {
  constexpr int64_t kFewest = 8, kStepsAtOnce = 64;
  const View& input = layer.input;
  const int64_t steps = layer.sequence.steps, batch = layer.sequence.batch, units = layer.spec.input_size;
  if (input.step_stride != 1 || input.unit_stride <= 1 || std::min(steps, units) < kFewest) return layer;
  const int64_t size = size_of(input.dtype);

  // Batch first, so that each thread writes memory of its own.
  const Block rows = arena.rows(batch * steps, 1, units, input.dtype);
  const LaneKernels& lanes = *current_kernels(input.dtype).lane;
  const int64_t runs = ceil_div(steps, kStepsAtOnce);
  const auto copy_part = [&](int part) {
    const Range own = split(batch * runs, threads, part, 1);
    for (int64_t run = own.begin; run < own.begin + own.size; ++run) {
      const int64_t row = run / runs, t = run % runs * kStepsAtOnce;
      const Block from{static_cast<char*>(input.shifted(row * input.row_stride + t).data),
                       input.unit_stride * size, 0, input.dtype};
      lanes.transpose(rows.from_row(row * steps + t), from, std::min(kStepsAtOnce, steps - t), units);
    }
  };
  if (run_together(threads, pool_size, copy_part) < threads) return layer;
  Layer* copy = new (arena.allocate<Layer>(1)) Layer(layer);
  copy->input = {rows.data, input.dtype, rows.row_stride / size, steps * rows.row_stride / size, 1};
  return *copy;
}

}  // namespace fused_rnn::cpu
