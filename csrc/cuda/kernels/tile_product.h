// A member's share of the recurrent product, with its weights on chip for the whole launch.
#pragma once

#include "cuda/kernels/numbers.h"
#include "cuda/primitives/memory.h"

namespace fused_rnn::cuda {

// Each warp keeps its first `Held` slabs in registers and the rest in shared memory. It leaves its sums in
// the partials: forward one for each panel, backward their total.
template <class T, Pass Way, int Panels, int Held>
class TileProduct {
  static constexpr bool kForward = Way == Pass::forward;
  using Slab = Piece[Panels][2];

 public:
  static constexpr int kSums = kForward ? Panels : 1;

  // The weights are ready after finish_copies.
  FUSED_DEVICE TileProduct(const Tiling& tiling, const Piece* packed, int member) : tiling_(tiling) {
    if (!multiplies()) return;
    const Piece* own =
        packed + (member * tiling.warps() + warp()) * tiling.depth * weight_pieces(Panels) + lane();
    FUSED_UNROLL
    for (int k = 0; k < Held; ++k) {
      if (k < tiling.depth) read_slab(held_[k], own + k * weight_pieces(Panels));
    }
    Piece* to = shared_slabs();
    for (int i = Held * weight_pieces(Panels); i < tiling.depth * weight_pieces(Panels); i += kWarpSize) {
      start_copy(to + i - Held * weight_pieces(Panels), own + i);
    }
  }

  FUSED_DEVICE void multiply(const char* operand, int rows) const {
    if (!multiplies()) return;
    if constexpr (std::is_same_v<T, float>) {
      if (!tiling_.tensor_cores) {
        FUSED_NO_UNROLL
        for (int first = 0; first < rows; first += kScalarRows) sweep_scalar(operand, first, rows);
        return;
      }
    }
    FUSED_NO_UNROLL
    for (int first = 0; first < rows; first += 16) sweep_tensor_cores(operand, first, rows);
  }

  // After a barrier: the sums for one of the member's units.
  FUSED_DEVICE void collect(int row, int unit, float (&sums)[kSums]) const {
    FUSED_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    for (int split = 0; split < tiling_.splits; ++split) {
      FUSED_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += partials(split, row)[i * tiling_.units() + unit];
    }
  }

 private:
  static constexpr int kScalarRows = 2;

  static FUSED_DEVICE int warp() { return thread_index() / kWarpSize; }
  static FUSED_DEVICE int lane() { return thread_index() % kWarpSize; }
  static FUSED_DEVICE int quad() { return lane() / 4; }
  static FUSED_DEVICE int quad_lane() { return lane() % 4; }
  FUSED_DEVICE bool multiplies() const { return warp() < tiling_.warps(); }
  FUSED_DEVICE int split() const { return warp() * kGroupUnits >> tiling_.unit_bits; }
  FUSED_DEVICE int first_unit() const { return (warp() * kGroupUnits & (tiling_.units() - 1)) + quad(); }

  FUSED_DEVICE Piece* shared_slabs() const {
    const int slabs = tiling_.depth > Held ? tiling_.depth - Held : 0;
    return reinterpret_cast<Piece*>(shared_memory()) + warp() * slabs * weight_pieces(Panels) + lane();
  }

  FUSED_DEVICE float* partials(int split, int row) const {
    return reinterpret_cast<float*>(shared_memory() + tiling_.partials_at) +
           (split * tiling_.rows + row) * tiling_.partial_stride;
  }

  static FUSED_DEVICE void read_slab(Slab& slab, const Piece* from) {
    FUSED_UNROLL
    for (int i = 0; i < 2 * Panels; ++i) slab[i / 2][i % 2] = from[i * kWarpSize];
  }

  template <class Body>
  FUSED_DEVICE void for_each_slab(Body&& body) const {
    FUSED_UNROLL
    for (int k = 0; k < Held; ++k) {
      if (k < tiling_.depth) body(k, held_[k]);
    }
    const Piece* from = shared_slabs();
    FUSED_NO_UNROLL
    for (int k = Held; k < tiling_.depth; ++k, from += weight_pieces(Panels)) {
      Slab slab;
      read_slab(slab, from);
      body(k, slab);
    }
  }

  // This lane's first piece of a row. A row past the end repeats the last one, and its sums are dropped.
  FUSED_DEVICE const Piece* lane_pieces(const char* operand, int row, int rows) const {
    return reinterpret_cast<const Piece*>(operand + smaller(row, rows - 1) * tiling_.operand_row_bytes) +
           split() * tiling_.depth * kSlabPieces + quad_lane();
  }

  FUSED_DEVICE Piece operand_piece(const Piece* pieces, int panel, int k) const {
    return pieces[((kForward ? 0 : panel) * tiling_.slabs() + k) * kSlabPieces];
  }

  // value(panel) is the sum for `row` and the unit `first_unit() + 8 * upper`.
  template <class Value>
  FUSED_DEVICE void store(int row, int upper, Value&& value) const {
    float* to = partials(split(), row) + first_unit() + 8 * upper;
    float total = 0;
    FUSED_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      if constexpr (kForward) to[panel * tiling_.units()] = value(panel);
      total += value(panel);
    }
    if constexpr (!kForward) *to = total;
  }

  // Sixteen rows, as two tiles of eight.
  FUSED_DEVICE void sweep_tensor_cores(const char* operand, int first, int rows) const {
    float sums[2][Panels][4] = {};
    const Piece* pieces[2] = {lane_pieces(operand, first + quad(), rows),
                              lane_pieces(operand, first + 8 + quad(), rows)};
    for_each_slab([&](int k, const Slab& slab) {
      FUSED_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        if (tile == 1 && first + 8 >= rows) continue;
        Piece b;
        FUSED_UNROLL
        for (int panel = 0; panel < Panels; ++panel) {
          if (panel == 0 || !kForward) {
            b = operand_piece(pieces[tile], panel, k);
            if constexpr (std::is_same_v<T, float>) {
              for (uint32_t& word : b.word) word = round_to_tf32(word);
            }
          }
          mma<kDTypeOf<T>>(sums[tile][panel], slab[panel][0], b.word[0], b.word[1]);
          mma<kDTypeOf<T>>(sums[tile][panel], slab[panel][1], b.word[2], b.word[3]);
        }
      }
    });
    FUSED_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int tile = i / 4, row = first + 8 * tile + 2 * quad_lane() + i % 2;
      if (row < rows) store(row, i % 4 / 2, [&](int panel) { return sums[tile][panel][i % 4]; });
    }
  }

  // True float32. Each lane of a quad sums over its own piece of every slab.
  FUSED_DEVICE void sweep_scalar(const char* operand, int first, int rows) const {
    float sums[kScalarRows][Panels][2] = {};
    for_each_slab([&](int k, const Slab& slab) {
      FUSED_UNROLL
      for (int r = 0; r < kScalarRows; ++r) {
        FUSED_UNROLL
        for (int panel = 0; panel < Panels; ++panel) {
          const Piece b = operand_piece(lane_pieces(operand, first + r, rows), panel, k);
          FUSED_UNROLL
          for (int i = 0; i < 8; ++i) {
            sums[r][panel][i % 2] +=
                float_of_bits(slab[panel][i / 4].word[i % 4]) * float_of_bits(b.word[i / 2]);
          }
        }
      }
    });
    FUSED_UNROLL
    for (int i = 0; i < 2 * kScalarRows; ++i) {
      FUSED_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        float& sum = sums[i / 2][panel][i % 2];
        sum += shuffle_xor(sum, 1);
        sum += shuffle_xor(sum, 2);
      }
      if (i % 4 == quad_lane() && first + i / 2 < rows) {
        store(first + i / 2, i % 2, [&](int panel) { return sums[i / 2][panel][i % 2]; });
      }
    }
  }

  const Tiling& tiling_;
  Slab held_[Held ? Held : 1];
};

}  // namespace fused_rnn::cuda
