// A member's share of the recurrent product, with its weights on chip for the whole launch.
#pragma once

#include "cuda/kernels/numbers.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

// A unit's values for all gates, or its one value.
template <int Count>
struct alignas(padded_sums(Count) * sizeof(float)) Sums {
  float of[padded_sums(Count)];
};

// Each warp keeps its first `Held` slabs in registers and the rest in shared memory. It leaves its sums in
// the partials: forward one for each panel, backward their total.
template <class T, Pass Way, int Panels, int Held>
class TileProduct {
  static constexpr bool kForward = Way == Pass::forward;
  static constexpr int kSums = kForward ? Panels : 1, kSlabWeights = weight_pieces(Panels);
  static constexpr int kOperandPanels = kForward ? 1 : Panels;
  using Slab = Piece[Panels][2];
  using Result = Sums<kSums>;

 public:
  // `unit` is the one that this thread collects. The weights are ready after finish_copies.
  FUSED_DEVICE TileProduct(const Tiling& tiling, const Piece* packed, int member, int unit)
      : tiling_(tiling) {
    const int split = warp() * kGroupUnits >> tiling.unit_bits;
    const int summed_unit = (warp() * kGroupUnits & (tiling.units() - 1)) + quad();
    const auto partials_of = [&](unsigned of_unit) {
      return tiling.partials_at + of_unit / kGroupUnits * tiling.splits * kSplitBytes +
             of_unit % kGroupUnits * int(sizeof(Result));
    };
    const int shared_slabs = larger(tiling.depth - Held, 0);
    slabs_ = shared_memory<Piece>((warp() * shared_slabs * kSlabWeights + lane()) * kPieceBytes);
    // With tensor cores, a lane has the sums of two rows in every eight.
    const int summed_row = uses_tensor_cores() ? 2 * quad_lane() : 0;
    rows_left_ = pinned(tiling.rows - summed_row);
    stored_ =
        shared_memory(partials_of(summed_unit) + split * kSplitBytes + summed_row * tiling.partial_row_bytes);
    collected_ = shared_memory(partials_of(unit));
    const int first_piece = split * tiling.depth * kOperandPanels * kSlabPieces + quad_lane();
    first_byte_ = pinned(first_piece * kPieceBytes + own_row() * tiling.operand_row_bytes);
    tiles_ = pinned(warp() < tiling.warps() ? unsigned(tiling.rows + 7) / 8 : 0);
    if (tiles_ == 0) return;

    const Piece* own = packed + (member * tiling.warps() + warp()) * tiling.depth * kSlabWeights + lane();
    FUSED_UNROLL
    for (int k = 0; k < Held; ++k) {
      if (k < tiling.depth) read_slab(held_[k], own + k * kSlabWeights);
    }
    for (int i = 0; i < shared_slabs * kSlabWeights; i += kWarpSize) {
      start_copy(slabs_ + i, own + Held * kSlabWeights + i);
    }
  }

  // Waits for the held weights, by using them. Otherwise the first product of every step would have to, and
  // would wait for the cell's loads too, since the hardware counts them together.
  FUSED_DEVICE void settle() {
    const uint32_t zero = unsigned(tiling_.depth) >> 31;
    FUSED_UNROLL
    for (int i = 0; i < Held * Panels * 8; ++i)
      held_[i / 8 / Panels][i / 8 % Panels][i / 4 % 2].word[i % 4] ^= zero;
  }

  // Over all the rows that a range may have. Those that it lacks hold older data, and no cell collects them.
  FUSED_DEVICE void multiply(const Piece* operand) const {
    const char* own = reinterpret_cast<const char*>(operand) + first_byte_;
    if constexpr (std::is_same_v<T, float>) {
      if (!uses_tensor_cores()) {
        FUSED_NO_UNROLL
        for (int first = 0; tiles_ && first < tiling_.rows; first += kScalarRows) sweep_scalar(own, first);
        return;
      }
    }
    if (architecture() < 80) {  // more sums at a time would spill registers
      FUSED_NO_UNROLL
      for (int tile = 0; tile < tiles_; ++tile)
        sweep_tensor_cores<1, 2>(reinterpret_cast<const char*>(row_of(own, 8 * tile)), 8 * tile);
      return;
    }
    if (tiles_ & 1) sweep_tensor_cores<1>(own, 0);
    if (tiles_ < 2) return;
    FUSED_NO_UNROLL
    for (int tile = tiles_ & 1; tile < tiles_; tile += 2) sweep_tensor_cores<2>(own, 8 * tile);
  }

  // After a barrier.
  FUSED_DEVICE Result collect(int row) const {
    const char* from = collected_ + row * tiling_.partial_row_bytes;
    Result total = *reinterpret_cast<const Result*>(from);
    FUSED_UNROLL
    for (int split = 1; split < kTileWarps; ++split) {
      if ((split & (split - 1)) == 0 && split >= tiling_.splits) break;  // `splits` is a power of two
      const Result part = *reinterpret_cast<const Result*>(from + split * kSplitBytes);
      FUSED_UNROLL
      for (int i = 0; i < kSums; ++i) total.of[i] += part.of[i];
    }
    return total;
  }

 private:
  static constexpr int kScalarRows = 2, kSplitBytes = kGroupUnits * sizeof(Result);

  static FUSED_DEVICE int warp() { return unsigned(thread_index()) / kWarpSize; }
  static FUSED_DEVICE int lane() { return thread_index() & (kWarpSize - 1); }
  static FUSED_DEVICE int quad() { return lane() >> 2; }
  static FUSED_DEVICE int quad_lane() { return thread_index() & 3; }
  FUSED_DEVICE bool uses_tensor_cores() const { return sizeof(T) == 2 || tiling_.tensor_cores; }
  FUSED_DEVICE int own_row() const { return uses_tensor_cores() ? smaller(quad(), tiling_.rows - 1) : 0; }

  static FUSED_DEVICE void read_slab(Slab& slab, const Piece* from) {
    FUSED_UNROLL
    for (int i = 0; i < 2 * Panels; ++i) slab[i / 2][i % 2] = from[i * kWarpSize];
  }

  template <class Body>
  FUSED_DEVICE void for_each_slab(Body&& body) const {
    FUSED_UNROLL
    for (int k = 0; k < Held; ++k) {
      if (k > 0 && k >= tiling_.depth) return;
      body(k, held_[k]);
    }
    const Piece* from = slabs_;
    FUSED_NO_UNROLL
    for (int k = Held; k < tiling_.depth; ++k, from += kSlabWeights) {
      Slab slab;
      read_slab(slab, from);
      body(k, slab);
    }
  }

  // The row `further` past the lane's own. One past the end repeats the last, and its sums are dropped.
  FUSED_DEVICE const Piece* row_of(const char* own, int further) const {
    return reinterpret_cast<const Piece*>(own + smaller(further, tiling_.rows - 1 - own_row()) *
                                                    tiling_.operand_row_bytes);
  }

  static FUSED_DEVICE Piece piece_of(const Piece* row, int panel, int k) {
    return row[(k * kOperandPanels + (kForward ? 0 : panel)) * kSlabPieces];
  }

  // value(i) is sum i of `Count` for the quad's first unit, or with `upper` for its second, 8 further on.
  template <int Count, class Value>
  FUSED_DEVICE void store(int row, int upper, Value&& value) const {
    Result result{{value(0)}};
    FUSED_UNROLL
    for (int i = 1; i < Count; ++i)
      result.of[kForward ? i : 0] = kForward ? value(i) : result.of[0] + value(i);
    reinterpret_cast<Result*>(stored_ + row * tiling_.partial_row_bytes)[8 * upper] = result;
  }

  // A tile is eight rows. For a single one, `own` is already the lane's row in it.
  template <int Tiles, int MostChains = 4>
  FUSED_DEVICE void sweep_tensor_cores(const char* own, int first) const {
    // Backward, separate sums only serve to keep enough products in flight.
    constexpr int kChains = kForward || Tiles * Panels <= MostChains ? Panels : 2;
    float sums[Tiles][kChains][4] = {};
    const Piece* own_rows[Tiles];
    FUSED_UNROLL
    for (int tile = 0; tile < Tiles; ++tile)
      own_rows[tile] = Tiles == 1 ? reinterpret_cast<const Piece*>(own) : row_of(own, first + 8 * tile);
    for_each_slab([&](int k, const Slab& slab) {
      Piece pieces[Tiles];
      FUSED_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        FUSED_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
          Piece& b = pieces[tile];
          if (panel == 0 || !kForward) b = piece_of(own_rows[tile], panel, k);
          mma<kDTypeOf<T>>(sums[tile][panel % kChains], slab[panel][0], b.word[0], b.word[1]);
          mma<kDTypeOf<T>>(sums[tile][panel % kChains], slab[panel][1], b.word[2], b.word[3]);
        }
      }
    });
    FUSED_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) {
      const int tile = i / 2, column = i % 2, row = first + 8 * tile + column;
      if (row >= rows_left_) continue;
      store<kChains>(row, 0, [&](int chain) { return sums[tile][chain][column]; });
      store<kChains>(row, 1, [&](int chain) { return sums[tile][chain][2 + column]; });
    }
  }

  // True float32. Each lane of a quad sums over its own piece of every slab.
  FUSED_DEVICE void sweep_scalar(const char* own, int first) const {
    constexpr int kChains = kForward || Panels == 1 ? Panels : 2;
    float sums[kScalarRows][kChains][2] = {};
    for_each_slab([&](int k, const Slab& slab) {
      FUSED_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        FUSED_UNROLL
        for (int r = 0; r < kScalarRows; ++r) {
          const Piece b = piece_of(row_of(own, first + r), panel, k);
          FUSED_UNROLL
          for (int i = 0; i < 8; ++i) {
            sums[r][panel % kChains][i % 2] +=
                float_of_bits(slab[panel][i / 4].word[i % 4]) * float_of_bits(b.word[i / 2]);
          }
        }
      }
    });
    FUSED_UNROLL
    for (int i = 0; i < 2 * kScalarRows; ++i) {
      FUSED_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        float& sum = sums[i / 2][chain][i % 2];
        sum += shuffle_xor(sum, 1);
        sum += shuffle_xor(sum, 2);
      }
      if (i % 4 == quad_lane() && first + i / 2 < rows_left_) {
        store<kChains>(first + i / 2, i % 2, [&](int chain) { return sums[i / 2][chain][i % 2]; });
      }
    }
  }

  const Tiling& tiling_;
  Piece* slabs_;           // this lane's part of the weights in shared memory
  char* stored_;           // the partials of this warp's split and this quad's unit
  const char* collected_;  // those of the first split and this thread's unit
  int first_byte_;         // that the lane reads of an operand
  int rows_left_;          // from the row of `stored_` on
  int tiles_;              // of eight rows; none in a warp that has no share
  Slab held_[Held ? Held : 1] = {};
};

}  // namespace fused_rnn::cuda
