// The tile kernel: the recurrent product and the cell together, for one step or for many.
#pragma once

#include "cuda/kernels/instances.h"
#include "cuda/kernels/tile_cell.h"
#include "cuda/kernels/tile_exchange.h"

namespace fused_rnn::cuda {

// A thread's unit of the state that global memory holds between launches, and between a thread's rows.
template <bool HasC, bool Persistent>
struct CarriedColumn {
  const Track& track;
  const int unit, hidden;

  FUSED_DEVICE Carried load(int row) const {
    const auto read = [](const float* from) { return Persistent ? *from : load_past_l1(from); };
    return {read(at(track.h, row)), HasC ? read(at(track.c, row)) : 0};
  }
  FUSED_DEVICE void store(int row, Carried state) const {
    *at(track.h, row) = state.h;
    if constexpr (HasC) *at(track.c, row) = state.c;
  }
  FUSED_DEVICE float* at(void* buffer, int row) const {
    return static_cast<float*>(buffer) + (int64_t(row) * hidden + unit);
  }
};

// Work is TileForward or TileBackward, and the tiling's schedule is one of `Served`. A launch of one step
// holds no weights in registers, so that the next launch fits beside it and loads its weights meanwhile.
template <class Work, Schedules Served>
FUSED_KERNEL(kTileThreads, Served == only(Schedule::tiled) ? 2 : 1)
void tile(FUSED_PARAMS(typename Work::Params) p) {
  using T = typename Work::Storage;
  constexpr bool kPersistent = Served != only(Schedule::tiled);
  constexpr bool kRanges = Served & (only(Schedule::tiled) | only(Schedule::grid));  // several in a team
  require_architecture(Served == only(Schedule::cluster) ? 90 : kDTypeOf<T> == DType::bfloat16 ? 80 : 75);
  const Seat seat(p);
  const auto& track = p.tracks[seat.direction];
  TileProduct<T, Work::kPass, Work::kGates, kPersistent ? held_slabs(Work::kGates) : 0> product(
      p.tiling, track.packed_weights, seat.member, seat.tile_unit);
  TileExchange<T, Work::kOperandPanels, Served> exchange(p, track, seat);
  const Work work(p, seat);
  const CarriedColumn<Work::kHasC, kPersistent> carried{track, seat.unit, p.hidden};
  Walk<typename Work::Params, Work::kPlain, kPersistent> walk(p, seat);
  const bool works = walk.first_row < walk.end_row;

  // In this order the loop begins as it goes on, with only the cell's loads under way. The assembler then
  // waits for them where they are used, and not at the top of each step.
  product.settle();
  exchange.open();
  typename Work::Loaded loaded{};
  if (works) work.load(walk, loaded);
  if constexpr (!kPersistent) {
    wait_for_previous_launch();
    if (p.has_successor) let_next_launch_start();
  }
  Carried state = works ? carried.load(walk.first_row) : Carried{};

  int i = 0;
  FUSED_NO_UNROLL
  do {
    RowRange rows = seat.first_range;
    FUSED_NO_UNROLL
    do {
      exchange.receive(i, rows);
      product.multiply(exchange.operand(i));
      sync_block();

      int row = seat.tile_row;
      FUSED_NO_UNROLL
      do {
        const bool live = works && row < rows.count;
        typename Work::Outcome outcome;
        if (live) {
          outcome = work.run(walk, loaded, state, product.collect(row));
          exchange.put(row, outcome.operand);
        }
        exchange.send(i, rows, row);
        if (live) {
          const Site site = walk.site();
          walk.advance();
          work.load(walk, loaded);
          work.store(site, outcome);
          state = outcome.state;
          if (walk.later_rows > 0) {
            carried.store(site.row, state);
            state = carried.load(walk.site().row);
          }
        }
        row += seat.row_step;
      } while (row - seat.tile_row < rows.count);
      rows.first += p.tiling.rows;
      rows.count = smaller(p.tiling.rows, seat.team_end - rows.first);
    } while (kRanges && rows.count > 0);
  } while (kPersistent && ++i < p.steps);

  if (works && walk.later_rows <= 0) carried.store(walk.first_row, state);
  if (work.ends_pass()) {
    FUSED_NO_UNROLL
    for (int row = walk.first_row; row < walk.end_row; row += walk.row_step)
      work.finish(row, carried.load(row));
  }
  exchange.close(seat);
}

template <Schedules Served, bool Plain>
TileKernels tile_kernels(const Spec& spec) {
  return visit_kernel_types(spec, []<class Cell, class T>(Cell, T) {
    if constexpr (is_tileable(Cell::traits) && !std::is_same_v<T, double>) {
      return TileKernels{kernel_of<ForwardParams>(tile<TileForward<Cell, T, Plain>, Served>),
                         kernel_of<BackwardParams>(tile<TileBackward<Cell, T, Plain>, Served>)};
    } else {
      return TileKernels{};
    }
  });
}

}  // namespace fused_rnn::cuda
