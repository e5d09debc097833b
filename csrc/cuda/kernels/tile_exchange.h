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
#include "cuda/params.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

// A NaN in every dtype, and so is its stand-in.
constexpr uint32_t kEmpty = 0xffffffff, kEmptyStandIn = 0x7fffffff;

struct RowRange {
  int first, count;
};

// Where the cell puts the next operand, indexed within the member's rows and units.
template <class T>
struct Outbox {
  T* data;
  int row_stride, panel_stride;
  FUSED_DEVICE T& at(int row, int panel, int unit) const {
    return data[row * row_stride + panel * panel_stride + unit];
  }
};

// `i` counts the steps of this launch. Every thread of the block makes each call.
template <class T, int Panels, bool Persistent>
class TileExchange {
  static constexpr int kPerPiece = kPieceBytes / sizeof(T);

 public:
  FUSED_DEVICE TileExchange(const StepParams& params, const Track& track, int member)
      : p(params), tiling(params.tiling), track_(track), member_(member) {}

  FUSED_DEVICE void open() const {
    if constexpr (Persistent) {
      // Padding is never sent, and must not be a NaN when it meets the weights' zeros.
      Piece* shared = reinterpret_cast<Piece*>(shared_memory());
      for (int at = tiling.operand_at / kPieceBytes + thread_index(); at < tiling.biases_at / kPieceBytes;
           at += kTileThreads) {
        shared[at] = Piece{};
      }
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

  FUSED_DEVICE char* operand(int i) const {
    const int buffer = is(Schedule::cluster) ? i % 2 : 0;
    return shared_memory() + tiling.operand_at + buffer * tiling.rows * tiling.operand_row_bytes;
  }

  FUSED_DEVICE void request(int i, RowRange rows) const {
    if (i == 0) {
      start_global_copies(rows);
    } else if (is(Schedule::cluster) && thread_index() == 0) {
      expect_bytes(barrier(i), rows.count * p.operand_stride * int(sizeof(T)));
    }
  }

  FUSED_DEVICE void receive(int i, RowRange rows) const {
    if (i == 0) {
      finish_copies();
    } else if (is(Schedule::cluster)) {
      while (!phase_ended(barrier(i), (i - 1) / 2 % 2)) continue;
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
    if (is(Schedule::block)) {
      return {reinterpret_cast<T*>(operand(i + 1)), tiling.operand_row_bytes / int(sizeof(T)),
              tiling.slabs() * kSlabPieces * kPerPiece};
    }
    return {reinterpret_cast<T*>(shared_memory() + tiling.outbox_at), Panels * tiling.units(),
            tiling.units()};
  }

  FUSED_DEVICE void send(int i, RowRange rows) const {
    if (is_last(i) || is(Schedule::block)) return;
    sync_block();
    // In a cluster, the lines go out once for each member.
    const int piece_bits = tiling.unit_bits - (sizeof(T) == 2 ? 3 : 2), lines = rows.count * Panels;
    const int copies = is(Schedule::cluster) ? tiling.members : 1;
    const int own_piece = thread_index() & ((1 << piece_bits) - 1),
              piece = (member_ << piece_bits) + own_piece;
    if (piece >= panel_pieces()) return;
    FUSED_NO_UNROLL
    for (int at = thread_index() >> piece_bits; at < lines * copies; at += kTileThreads >> piece_bits) {
      const int rank = at / lines, line = at - rank * lines;
      Piece data =
          reinterpret_cast<Piece*>(shared_memory() + tiling.outbox_at)[(line << piece_bits) + own_piece];
      if (is(Schedule::cluster)) {
        send_to_block(rank, shared_line(i + 1, line) + piece, data, barrier(i + 1));
      } else {
        for (uint32_t& word : data.word) word = word == kEmpty ? kEmptyStandIn : word;
        store_across_grid(mailbox(i + 1, rows) + line * panel_pieces() + piece, data);
      }
    }
  }

 private:
  FUSED_DEVICE bool is(Schedule schedule) const { return Persistent && tiling.schedule == schedule; }
  FUSED_DEVICE bool is_last(int i) const { return !Persistent || i == p.steps - 1; }

  // A line is one panel of one row. In global memory, lines lie end to end.
  FUSED_DEVICE int panel_pieces() const { return p.panel_stride / kPerPiece; }
  FUSED_DEVICE Piece* shared_line(int i, int line) const {
    return reinterpret_cast<Piece*>(operand(i) + line / Panels * tiling.operand_row_bytes) +
           line % Panels * tiling.slabs() * kSlabPieces;
  }
  FUSED_DEVICE Piece* mailbox(int i, RowRange rows) const {
    const int64_t row = (i - 1) * p.timeline.sequence.batch + rows.first;
    return static_cast<Piece*>(track_.mailboxes) + row * Panels * panel_pieces();
  }
  FUSED_DEVICE Barrier* barrier(int i) const {
    return reinterpret_cast<Barrier*>(shared_memory() + tiling.barriers_at) + i % 2;
  }

  // Steps through lines of `width` pieces, a block's worth at a time, without dividing at each one.
  struct Cursor {
    int width, line, piece, line_step, piece_step;
    FUSED_DEVICE explicit Cursor(int pieces)
        : width(pieces),
          line(thread_index() / pieces),
          piece(thread_index() % pieces),
          line_step(kTileThreads / pieces),
          piece_step(kTileThreads % pieces) {}
    FUSED_DEVICE void advance() {
      line += line_step;
      piece += piece_step;
      if (piece >= width) piece -= width, ++line;
    }
  };

  FUSED_DEVICE void start_global_copies(RowRange rows) const {
    const Piece* from =
        static_cast<const Piece*>(track_.operand) + int64_t(rows.first) * Panels * panel_pieces();
    FUSED_NO_UNROLL
    for (Cursor at(tiling.slabs() * kSlabPieces); at.line < rows.count * Panels; at.advance()) {
      Piece* to = shared_line(0, at.line) + at.piece;
      if (at.piece < panel_pieces()) {
        start_copy(to, from + at.line * panel_pieces() + at.piece);
      } else {
        *to = Piece{};
      }
    }
  }

  static FUSED_DEVICE bool is_whole(const Piece& piece) {
    return piece.word[0] != kEmpty && piece.word[1] != kEmpty && piece.word[2] != kEmpty &&
           piece.word[3] != kEmpty;
  }

  FUSED_DEVICE void poll_mailbox(int i, RowRange rows) const {
    constexpr int kInFlight = 8;
    const Piece* from = mailbox(i, rows);
    const int count = rows.count * Panels * panel_pieces();
    Cursor at(panel_pieces());
    FUSED_NO_UNROLL
    for (int first = thread_index(); first < count; first += kInFlight * kTileThreads) {
      Piece pieces[kInFlight];
      for (bool whole = false; !whole;) {
        FUSED_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const int index = first + n * kTileThreads;
          pieces[n] = index < count ? load_across_grid(from + index) : Piece{};
        }
        whole = true;
        for (const Piece& piece : pieces) whole &= is_whole(piece);
      }
      FUSED_UNROLL
      for (int n = 0; n < kInFlight; ++n, at.advance()) {
        if (first + n * kTileThreads < count) shared_line(i, at.line)[at.piece] = pieces[n];
      }
    }
  }

  const StepParams& p;
  const Tiling& tiling;
  const Track& track_;
  const int member_;
};

}  // namespace fused_rnn::cuda
