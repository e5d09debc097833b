// How one step's result reaches every member of the team as the next step's operand.
//
// A launch's first step reads the operand from global memory and its last step writes it there. In between:
//   block     the cell writes straight into the operand
//   cluster   members send to each other's shared memory, and an mbarrier counts the bytes. Two buffers are
//             enough: nobody can send step i + 2 before every member has multiplied step i and sent i + 1
//   grid      members write to a mailbox that is used once per launch, and readers poll until no word is
//             kEmpty. The data is its own signal, so nothing has to be ordered and no fence is needed
//
// The units of a piece belong to neighbouring lanes, so each warp sends its own part of the outbox, and
// waits for no other. Two barriers, the end of `receive` and the one after the product, stand between any
// other read of shared memory and the next write there.
#pragma once

#include "cuda/device.h"
#include "cuda/kernels/patience.h"
#include "cuda/kernels/tile_walk.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

// `i` counts the steps of this launch, and `row` is within a range. Every thread of the block makes each
// call but `put`.
template <class T, int Panels, Schedules Served>
class TileExchange {
  static constexpr bool kPersistent = Served != only(Schedule::tiled);
  static constexpr int kPieceLanes = kPieceBytes / sizeof(T), kPollRounds = kPollPieces / kTileThreads;
  static_assert(Panels <= kPieceLanes && kPieceLanes <= kGroupUnits);

 public:
  FUSED_DEVICE TileExchange(const StepParams& params, const Track& track, const Seat& seat)
      : p(params),
        tiling(params.tiling),
        track_(track),
        own_unit_(shared_memory(tiling.outbox_at + byte_of(seat.tile_unit))),
        own_piece_(shared_memory<Piece>(tiling.outbox_at + byte_of(seat.tile_unit & -kPieceLanes))),
        piece_byte_(pinned(byte_of(seat.unit & -kPieceLanes))),
        turn_(
            pinned(seat.unit / kPieceLanes < tiling.live_pieces ? seat.unit % kPieceLanes : kMaxClusterSize)),
        expected_bytes_(
            pinned(thread_index() ? 0 : seat.first_range.count * Panels * tiling.live_pieces * kPieceBytes)) {
  }

  FUSED_DEVICE void open() const {
    // No cell writes the padding, which must not be a NaN when it meets the weights' zeros.
    const int first = (kPersistent ? tiling.operand_at : tiling.outbox_at) + thread_index() * kPieceBytes;
    FUSED_NO_UNROLL
    for (int at = first; at < tiling.barriers_at; at += kTileThreads * kPieceBytes) {
      *shifted(operand_, at - tiling.operand_at) = Piece{};
    }
    if (is(Schedule::cluster)) {
      if (thread_index() < 2) init_barrier(barrier(thread_index()));
      sync_cluster();
    }
    if constexpr (kPersistent) sync_block();
  }

  FUSED_DEVICE void close(const Seat& seat) const {
    if (!is(Schedule::block) && !is(Schedule::cluster)) return;
    sync_warp();
    FUSED_NO_UNROLL
    for (int row = seat.tile_row; row < seat.first_range.count; row += seat.row_step) {
      post(row, track_.next_operand, seat.first_range.first);
    }
    // A block's shared memory must outlive whatever it has in flight.
    if (is(Schedule::cluster)) sync_cluster();
  }

  FUSED_DEVICE Piece* operand(int i) const {
    return is(Schedule::cluster) ? shifted(operand_, (i & 1) * buffer_bytes_) : operand_;
  }

  FUSED_DEVICE void receive(int i, RowRange rows) {
    if (i == 0) {
      const Piece* from = global_row(track_.operand, rows.first);
      FUSED_NO_UNROLL
      for (int at = thread_index(); at < pieces_of(rows); at += kTileThreads)
        start_copy(operand_ + at, from + at);
      finish_copies();
    } else if (is(Schedule::cluster)) {
      wait_for_members(i);
    } else if (is(Schedule::grid)) {
      poll_mailbox(i, rows);
    }
    sync_block();
  }

  FUSED_DEVICE void put(int row, const T (&values)[Panels]) const {
    T* to = reinterpret_cast<T*>(own_unit_ + row * tiling.outbox_row_bytes);
    FUSED_UNROLL
    for (int panel = 0; panel < Panels; ++panel) *shifted(to, panel * kSlabBytes) = values[panel];
  }

  // The lanes of a piece share out the members, or its panels.
  FUSED_DEVICE void send(int i, RowRange rows, int row) const {
    if (is(Schedule::block) || (is(Schedule::cluster) && is_last(i))) return;
    sync_warp();
    if (row >= rows.count) return;
    if (is_last(i)) return post(row, track_.next_operand, rows.first);
    if (is(Schedule::grid)) return post(row, track_.mailboxes, i * batch() + rows.first);
    Piece* to = shifted(operand(i + 1), row * tiling.operand_row_bytes + piece_byte_);
    Piece pieces[Panels];
    FUSED_UNROLL
    for (int panel = 0; panel < Panels; ++panel) pieces[panel] = own_piece(row, panel);
    FUSED_NO_UNROLL
    for (int rank = turn_; rank < tiling.members; rank += kPieceLanes) {
      FUSED_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        send_to_block(rank, to + panel * kSlabPieces, pieces[panel], barrier(i + 1));
      }
    }
  }

 private:
  FUSED_DEVICE bool is(Schedule schedule) const {
    return Served & only(schedule) && (Served == only(schedule) || tiling.schedule == schedule);
  }
  FUSED_DEVICE bool is_last(int i) const { return !kPersistent || i + 1 == p.steps; }
  FUSED_DEVICE int batch() const { return int(p.timeline.sequence.batch); }
  FUSED_DEVICE Barrier* barrier(int i) const { return barriers_ + (i & 1); }
  FUSED_DEVICE int pieces_of(RowRange rows) const {
    return unsigned(rows.count * tiling.operand_row_bytes) / kPieceBytes;
  }
  static FUSED_DEVICE int byte_of(int unit) { return operand_byte(unit * sizeof(T), Panels); }

  template <class Type, class Int>
  static FUSED_DEVICE Type* shifted(Type* from, Int bytes) {
    return reinterpret_cast<Type*>(reinterpret_cast<char*>(from) + bytes);
  }
  FUSED_DEVICE Piece* global_row(const void* operand, int row) const {
    return TokenRows{static_cast<char*>(const_cast<void*>(operand)), pinned(tiling.operand_row_bytes)}
        .at<Piece>(row);
  }
  FUSED_DEVICE Piece own_piece(int row, int panel) const {
    return *shifted(own_piece_, row * tiling.outbox_row_bytes + panel * kSlabBytes);
  }

  FUSED_DEVICE void post(int row, void* operand, int first_row) const {
    if (turn_ >= Panels) return;
    const int panel = Panels == 1 ? 0 : turn_;
    Piece piece = own_piece(row, panel);
    for (uint32_t& word : piece.word) word = smaller(word, kEmpty - 1);  // another NaN
    store_across_grid(
        shifted(global_row(operand, first_row + row), unsigned(panel * kSlabBytes + piece_byte_)), piece);
  }

  FUSED_DEVICE void wait_for_members(int i) {
    if (expected_bytes_) expect_bytes(barrier(i), expected_bytes_);
    const auto have_sent = [&] { return phase_ended(barrier(i), (i - 1) >> 1 & 1); };
    if (have_sent()) return;
    patience_.wait_until(have_sent);
    // A second arrival in a phase that never ended would be a hardware error.
    if (patience_.ran_out()) expected_bytes_ = 0;
  }

  FUSED_DEVICE void poll_mailbox(int i, RowRange rows) {
    const Piece* from = global_row(mailboxes_, (i - 1) * batch() + rows.first);
    Piece* to = polled_;
    int count = pieces_of(rows);
    FUSED_NO_UNROLL
    for (; count > kPollPieces; count -= kPollPieces, from += kPollPieces, to += kPollPieces) {
      patience_.wait_until([&] { return look<kPollRounds, kPollRounds>(from, to, kPollPieces); });
    }
    patience_.wait_until([&] { return look<1, kPollRounds>(from, to, count); });
  }

  // Copies the thread's share of `count` pieces, and says whether all had come. The block's threads take the
  // same number of rounds, so a search for it leads to code without branches, whose loads all overlap.
  template <int Fewest, int Most>
  FUSED_DEVICE bool look(const Piece* from, Piece* to, int count) const {
    if constexpr (constexpr int kMiddle = (Fewest + Most) / 2; Fewest < Most) {
      return count <= kMiddle * kTileThreads ? look<Fewest, kMiddle>(from, to, count)
                                             : look<kMiddle + 1, Most>(from, to, count);
    } else {
      const bool has_last = thread_ < count - (Most - 1) * kTileThreads;
      Piece pieces[Most] = {};
      FUSED_UNROLL
      for (int n = 0; n < Most; ++n) {
        if (n < Most - 1 || has_last) pieces[n] = load_across_grid(from + n * kTileThreads);
      }
      uint32_t largest = 0;
      FUSED_UNROLL
      for (int n = 0; n < Most; ++n) {
        if (n < Most - 1 || has_last) to[n * kTileThreads] = pieces[n];
        for (const uint32_t word : pieces[n].word) largest = larger(largest, word);
      }
      return largest != kEmpty;
    }
  }

  const StepParams& p;
  const Tiling& tiling;
  const Track& track_;
  char* const own_unit_;  // in the outbox's first row
  Piece* const own_piece_;
  const int piece_byte_;  // in a row of the operand
  const int turn_;        // among the lanes of that piece; past every member and panel if it is padding
  int expected_bytes_;    // in the thread that arrives at the mbarriers
  Piece* const operand_ = shared_memory<Piece>(tiling.operand_at);
  const int buffer_bytes_ = pinned(tiling.rows * tiling.operand_row_bytes);
  Piece* const polled_ = shared_memory<Piece>(tiling.operand_at + thread_index() * kPieceBytes);
  const int thread_ = pinned(thread_index());
  const Piece* const mailboxes_ = pinned_global(track_.mailboxes + thread_);
  Barrier* const barriers_ = shared_memory<Barrier>(tiling.barriers_at);
  Patience patience_{p};
};

}  // namespace fused_rnn::cuda
