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

  // A thread keeps one unit, and the same rows at every step, so the carried state is its own.
  const int tile_unit = thread_index() & (tiling.units() - 1),
            unit = pinned(member * tiling.units() + tile_unit);
  const int first_row = thread_index() >> tiling.unit_bits, row_step = kTileThreads >> tiling.unit_bits;

  const Product product(tiling, p.tracks[direction].packed_weights, member, tile_unit);
  TileExchange<T, Work::kOperandPanels, Persistent> exchange(p, p.tracks[direction], member);
  Work work(p, direction, {unit, tile_unit});
  exchange.open();

  FUSED_NO_UNROLL
  for (int i = 0; i < (Persistent ? p.steps : 1); ++i) {
    work.enter_step(i);
    FUSED_NO_UNROLL
    for (int first = team * tiling.rows; first < batch; first += tiling.teams * tiling.rows) {
      const RowRange rows{first, smaller(tiling.rows, batch - first)};
      const int own_rows = unit < p.hidden ? rows.count : 0;

      typename Work::Loaded next{};
      if (first_row < own_rows) next = work.load_token(first + first_row);
      if constexpr (!Persistent) {
        wait_for_previous_launch();
        if (p.has_successor) let_next_launch_start();
      }
      exchange.request(i, rows);
      if (first_row < own_rows) work.template load_state<Persistent>(first + first_row, next);
      exchange.receive(i, rows);
      product.multiply(exchange.operand(i), rows.count);
      sync_block();

      const Outbox<T> outbox = exchange.outbox(i, rows);
      FUSED_NO_UNROLL
      for (int row = first_row; row < own_rows; row += row_step) {
        const typename Work::Loaded current = next;
        if (row + row_step < own_rows) {
          next = work.load_token(first + row + row_step);
          work.template load_state<Persistent>(first + row + row_step, next);
        }
        work.finish(first + row, current, product.collect(row), outbox.at(row, tile_unit),
                    outbox.panel_stride);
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
