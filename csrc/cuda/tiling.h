// How the tile kernel divides a step's recurrent product among blocks and warps.
//
// A team of blocks owns some batch rows, and each member owns `units` hidden units with all their gates. The
// weights are G panels of (H, H). Forward, panel g times h gives gate g. Backward, the transposed panel g
// times gate g's adjoint is one term of h's adjoint. Either way the operand is what the team made last step.
#pragma once

#include "core/problem.h"

namespace fused_rnn::cuda {

enum class Pass : int { forward, backward };

enum class Schedule : int {
  stepwise,  // a cuBLAS product and one kernel per stage
  tiled,     // the tile kernel, launched once per step
  block,     // the rest are persistent, and differ in the team: one block,
  cluster,   // a Hopper cluster,
  grid,      // or blocks of a cooperative launch
};
constexpr int kScheduleCount = 5;

// A bit for each Schedule.
using Schedules = unsigned;
FUSED_INLINE constexpr Schedules only(Schedule schedule) { return 1u << int(schedule); }

FUSED_INLINE constexpr bool is_persistent(Schedule schedule) { return schedule >= Schedule::block; }

constexpr int kWarpSize = 32;
constexpr int kTileWarps = 8;
constexpr int kTileThreads = kTileWarps * kWarpSize;
constexpr int kGroupUnits = 16;  // the rows of an mma's A operand

// The unit of every bulk move.
struct alignas(16) Piece {
  uint32_t word[4];
};
constexpr int kPieceBytes = sizeof(Piece);

// A slab is 64 bytes along the summed axis: one piece for each lane of a quad, and the depth of two mma's.
constexpr int kSlabPieces = 4;
constexpr int kSlabBytes = kSlabPieces * kPieceBytes;

// An operand's row is (slabs, panels, kSlabBytes). This finds a byte of the first panel in it.
FUSED_INLINE constexpr unsigned operand_byte(unsigned byte, unsigned panels) {
  return byte / kSlabBytes * panels * kSlabBytes + byte % kSlabBytes;
}

// The pieces that hold one slab of a group's weights, over all panels.
FUSED_INLINE constexpr int weight_pieces(int panels) { return panels * 2 * kWarpSize; }

// A forward tile keeps a unit's values for all gates side by side, to move them with one instruction.
FUSED_INLINE constexpr int padded_sums(int count) { return count == 3 ? 4 : count; }

// In the grid's mailboxes, a word that has not come. It is a NaN in every dtype.
constexpr uint32_t kEmpty = 0xffffffff;

// A block looks for this many pieces with one trip to L2: a power of two, and room for the rows' padding.
constexpr int kPollPieces = 9 * kTileThreads;

// How many of its slabs a warp of a persistent kernel keeps in registers.
FUSED_INLINE constexpr int held_slabs(int panels) { return panels == 1 ? 8 : 16 / panels; }

struct Tiling {
  Schedule schedule = Schedule::stepwise;
  bool tensor_cores = false;
  int members = 0, teams = 0;  // blocks in a team, and teams in a direction
  int directions = 0;          // in one launch
  int rows = 0;                // that a team takes at a time
  int team_rows = 0;           // that it owns: a multiple of `rows`
  int unit_bits = 0;           // log2 of a member's units
  int splits = 0, depth = 0;   // `splits` warps share a group of units, summing over `depth` slabs each
  int live_pieces = 0;         // of an operand's panel, which is `slabs()` long; the rest stays zero

  // Shared memory, in bytes. The weights that registers do not hold come first.
  int operand_at = 0, operand_row_bytes = 0;   // as in global memory; two in a cluster
  int partials_at = 0, partial_row_bytes = 0;  // (rows, groups, splits, 16, sums) floats
  // The member's part of the next operand, where the cell writes. In a team of one block this is the operand.
  int outbox_at = 0, outbox_row_bytes = 0;
  int barriers_at = 0;
  int shared_bytes = 0;

  FUSED_INLINE int units() const { return 1 << unit_bits; }
  FUSED_INLINE int groups() const { return units() / kGroupUnits; }
  FUSED_INLINE int warps() const { return groups() * splits; }  // those that multiply
  FUSED_INLINE int slabs() const { return splits * depth; }
};

}  // namespace fused_rnn::cuda
