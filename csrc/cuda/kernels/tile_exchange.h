// How one step's result reaches every member of the team as the next step's operand.
//
// A launch's first step reads the operand from global memory and its last step writes it there. In between:
//   block     the cell writes straight into the operand
//   cluster   members send to each other's shared memory, and an mbarrier counts the bytes. Two buffers are
//             enough: nobody can send step i + 2 before every member has multiplied step i and sent i + 1
//   grid      members write to a mailbox that is used once per launch, and readers poll until no word is
//             kEmpty. The data is its own signal, so nothing has to be ordered and no fence is needed
#pragma once

#include "cuda/kernels/numbers.h"
#include "cuda/kernels/patience.h"
#include "cuda/params.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

constexpr uint32_t kEmptyStandIn = 0x7fffffff;  // another NaN, for data that looks like kEmpty

struct RowRange {
  int first, count;
};

// Where the cell puts the next operand, indexed within the member's rows and units.
template <class T>
struct Outbox {
  T* data;
  int row_stride, panel_stride;
  FUSED_DEVICE T* at(int row, int unit) const { return data + (row * row_stride + unit); }
};

// `i` counts the steps of this launch. Every thread of the block makes each call.
template <class T, int Panels, bool Persistent>
class TileExchange {
 public:
  FUSED_DEVICE TileExchange(const StepParams& params, const Track& track, int member)
      : p(params), tiling(params.tiling), track_(track), member_(member) {}

  FUSED_DEVICE void open() const {
    if constexpr (Persistent) {
      // Padding is never sent, and must not be a NaN when it meets the weights' zeros.
      const int pieces = (tiling.biases_at - tiling.operand_at) / kPieceBytes;
      for (int at = thread_index(); at < pieces; at += kTileThreads) operand_[at] = Piece{};
      if (is(Schedule::cluster)) {
        if (thread_index() < 2) init_barrier(barrier(thread_index()));
        sync_cluster();
      }
      sync_block();
    }
  }

  // A block's shared memory must outlive whatever it has in flight.
  FUSED_DEVICE void close() const {
    if (is(Schedule::cluster)) sync_cluster();
  }

  FUSED_DEVICE Piece* operand(int i) const {
    return is(Schedule::cluster) && i & 1 ? operand_ + tiling.rows * row_pieces() : operand_;
  }

  FUSED_DEVICE void request(int i, RowRange rows) const {
    if (i == 0) {
      const Piece* from = static_cast<const Piece*>(track_.operand) + int64_t(rows.first) * row_pieces();
      FUSED_NO_UNROLL
      for (int at = thread_index(); at < rows.count * row_pieces(); at += kTileThreads) {
        start_copy(operand_ + at, from + at);
      }
    } else if (is(Schedule::cluster) && thread_index() == 0 && !patience_.ran_out()) {
      // A second arrival in a phase that never ended would be a hardware error.
      expect_bytes(barrier(i), rows.count * Panels * tiling.live_pieces * kPieceBytes);
    }
  }

  FUSED_DEVICE void receive(int i, RowRange rows) {
    if (i == 0) {
      finish_copies();
    } else if (is(Schedule::cluster)) {
      for (int ticks = 0; !phase_ended(barrier(i), (i - 1) >> 1 & 1) && patience_.lasts(ticks);) continue;
    } else if (is(Schedule::grid)) {
      poll_mailbox(i, rows);
    }
    sync_block();
  }

  FUSED_DEVICE Outbox<T> outbox(int i, RowRange rows) const {
    if (is_last(i)) {
      T* first = static_cast<T*>(track_.next_operand) + int64_t(rows.first) * p.operand_stride;
      return {first + member_ * tiling.units(), p.operand_stride, p.panel_stride};
    }
    if (is(Schedule::block)) return {reinterpret_cast<T*>(operand_), p.operand_stride, p.panel_stride};
    return {beside_operand<T>(tiling.outbox_at), Panels * tiling.units(), tiling.units()};
  }

  FUSED_DEVICE void send(int i, RowRange rows) const {
    if (is_last(i) || is(Schedule::block)) return;
    sync_block();
    const int piece_bits = tiling.unit_bits - (sizeof(T) == 2 ? 3 : 2);
    const int piece = (member_ << piece_bits) + (thread_index() & ((1 << piece_bits) - 1));
    if (piece >= tiling.live_pieces) return;
    FUSED_NO_UNROLL
    for (int at = thread_index(); at < rows.count * Panels << piece_bits; at += kTileThreads) {
      const unsigned line = at >> piece_bits;  // one panel of one row
      const int to = line / Panels * row_pieces() + line % Panels * tiling.slabs() * kSlabPieces + piece;
      Piece data = beside_operand<Piece>(tiling.outbox_at)[at];
      if (is(Schedule::cluster)) {
        for (int rank = 0; rank < tiling.members; ++rank)
          send_to_block(rank, operand(i + 1) + to, data, barrier(i + 1));
      } else {
        for (uint32_t& word : data.word) word = word == kEmpty ? kEmptyStandIn : word;
        store_across_grid(mailbox(i + 1, rows) + to, data);
      }
    }
  }

 private:
  FUSED_DEVICE bool is(Schedule schedule) const { return Persistent && tiling.schedule == schedule; }
  FUSED_DEVICE bool is_last(int i) const { return !Persistent || i == p.steps - 1; }
  FUSED_DEVICE int row_pieces() const { return unsigned(tiling.operand_row_bytes) / kPieceBytes; }

  template <class Type>
  FUSED_DEVICE Type* beside_operand(int at) const {
    return reinterpret_cast<Type*>(reinterpret_cast<char*>(operand_) + (at - tiling.operand_at));
  }
  FUSED_DEVICE Barrier* barrier(int i) const { return beside_operand<Barrier>(tiling.barriers_at) + (i & 1); }

  FUSED_DEVICE Piece* mailbox(int i, RowRange rows) const {
    return track_.mailboxes + ((i - 1) * int(p.timeline.sequence.batch) + rows.first) * row_pieces();
  }

  // kEmpty is the largest word.
  static FUSED_DEVICE bool is_whole(const Piece& piece) {
    return larger(larger(piece.word[0], piece.word[1]), larger(piece.word[2], piece.word[3])) != kEmpty;
  }

  FUSED_DEVICE void poll_mailbox(int i, RowRange rows) {
    constexpr int kInFlight = 8;
    const int count = rows.count * row_pieces();
    FUSED_NO_UNROLL
    for (int first = thread_index(); first < count; first += kInFlight * kTileThreads) {
      const Piece* from = mailbox(i, rows) + first;
      Piece pieces[kInFlight];
      for (int ticks = 0;;) {
        FUSED_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          pieces[n] = first + n * kTileThreads < count ? load_across_grid(from + n * kTileThreads) : Piece{};
        }
        bool whole = true;
        for (const Piece& piece : pieces) whole &= is_whole(piece);
        if (whole || !patience_.lasts(ticks)) break;
      }
      FUSED_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kTileThreads < count) operand_[first + n * kTileThreads] = pieces[n];
      }
    }
  }

  const StepParams& p;
  const Tiling& tiling;
  const Track& track_;
  const int member_;
  Piece* const operand_ = shared_memory<Piece>(tiling.operand_at);
  Patience patience_{p.stalled};
};

}  // namespace fused_rnn::cuda
