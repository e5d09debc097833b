// The tile kernel: the recurrent product and the cell together, for one step or for many.
#pragma once

#include "cuda/kernels/instances.h"
#include "cuda/kernels/tile_cell.h"
#include "cuda/kernels/tile_product.h"

namespace fused_rnn::cuda {

// Work is TileForward or TileBackward. A launch of one step holds no weights in registers, so that the next
// launch fits beside it and loads its weights meanwhile.
template <class Work, bool Persistent>
FUSED_KERNEL(kTileThreads, Persistent ? 1 : 2)
void tile(FUSED_PARAMS(typename Work::Params) p) {
  using T = typename Work::Storage;
  using Product = TileProduct<T, Work::kPass, Work::kGates, Persistent ? held_slabs(Work::kGates) : 0>;
  const Tiling& tiling = p.tiling;
  const int member = block_x() % tiling.members, team = block_x() / tiling.members;
  const int direction = p.first_direction + block_y(), batch = int(p.timeline.sequence.batch);

  const Product product(tiling, p.tracks[direction].packed_weights, member);
  const TileExchange<T, Work::kOperandPanels, Persistent> exchange(p, p.tracks[direction], member);
  const Work work{p, direction};
  work.prepare(member);
  exchange.open();
  if constexpr (!Persistent) {
    wait_for_previous_launch();
    let_next_launch_start();
  }

  // A thread keeps one unit, and the same rows at every step, so the carried state is its own.
  const int tile_unit = thread_index() & (tiling.units() - 1), unit = member * tiling.units() + tile_unit;
  const int first_tile_row = thread_index() >> tiling.unit_bits, row_step = kTileThreads >> tiling.unit_bits;

  FUSED_NO_UNROLL
  for (int i = 0; i < (Persistent ? p.steps : 1); ++i) {
    const int64_t step = p.step + Work::kStepSign * i;
    FUSED_NO_UNROLL
    for (int first = team * tiling.rows; first < batch; first += tiling.teams * tiling.rows) {
      const RowRange rows{first, smaller(tiling.rows, batch - first)};
      const int own_rows = unit < p.hidden ? rows.count : 0;
      const auto item = [&](int tile_row) { return Item{first + tile_row, unit, tile_row, tile_unit}; };

      exchange.request(i, rows);
      typename Work::Loaded loaded{};
      if (first_tile_row < own_rows) loaded = work.load(step, item(first_tile_row));
      if (unit % 8 == 0) {  // one call for every 32 bytes or less
        FUSED_NO_UNROLL
        for (int row = first_tile_row; row < own_rows; row += row_step) {
          work.prefetch_step(step + Work::kStepSign * kPrefetchSteps, item(row));
        }
      }
      exchange.receive(i, rows);
      product.multiply(exchange.operand(i), rows.count);
      sync_block();

      const Outbox<T> outbox = exchange.outbox(i, rows);
      FUSED_NO_UNROLL
      for (int row = first_tile_row; row < own_rows; row += row_step) {
        const typename Work::Loaded current = loaded;
        if (row + row_step < own_rows) loaded = work.load(step, item(row + row_step));
        float sums[Product::kSums];
        product.collect(row, tile_unit, sums);
        work.finish(step, item(row), current, sums, outbox);
      }
      exchange.send(i, rows);
    }
  }
  exchange.close();
}

template <bool Persistent>
TileKernels tile_kernels(const Spec& spec) {
  return visit_kernel_types(spec, []<class Cell, class T>(Cell, T) {
    if constexpr (is_tileable(Cell::traits) && !std::is_same_v<T, double>) {
      return TileKernels{kernel_of<ForwardParams>(tile<TileForward<Cell, T>, Persistent>),
                         kernel_of<BackwardParams>(tile<TileBackward<Cell, T>, Persistent>)};
    } else {
      return TileKernels{};
    }
  });
}

}  // namespace fused_rnn::cuda
