// The register-tiled product with a right operand in panels.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/operands.h"

namespace fused_rnn::cpu {
namespace {

struct Tile {
  char* c;
  const char* a[kTileRows];  // if transposed, only the first, with a_stride between words of depth
  const char* b;
  const char* addend;  // c, the bias with stride 0, or null
  int64_t c_stride, a_stride, b_stride, addend_stride;
  int64_t depth;  // in words
  int last_lanes;
  const char* ahead;  // prefetched, one address for each word of depth
  int64_t ahead_stride;
  const char* const* next_rows;  // kTileRows rows of a
};

// The last two are plain tiles that also prefetch: `ahead`, or `next_rows`.
enum TileKind { kPlainTile, kTransposedTile, kLookaheadTile, kNextRowsTile, kTileKinds };

template <class Operands, int Rows, int Vectors, TileKind Kind>
void multiply_tile(const Tile& tile) {
  constexpr bool transposed = Kind == kTransposedTile;
  using Real = typename Operands::Real;
  using Word = typename Operands::Word;
  using V = Vec<Word>;
  constexpr int held = kRegisters - Rows * Vectors - 1 - Operands::temporaries;  // of b's vectors
  // A small tile has too few sums to hide the multiply-add's latency, so it splits the depth as well.
  constexpr int chains = Rows * Vectors < 3 ? 4 : Rows * Vectors < (kRegisters > 16 ? 8 : 6) ? 2 : 1;
  V sums[chains][Rows][Vectors] = {};

  const char *a[Rows], *b = tile.b;
  FUSED_UNROLL
  for (int r = 0; r < Rows; ++r) a[r] = transposed ? tile.a[0] + r * sizeof(Real) : tile.a[r];
  [[maybe_unused]] const char* ahead = Kind == kLookaheadTile ? tile.ahead : nullptr;
  [[maybe_unused]] const int64_t ahead_stride = Kind == kLookaheadTile ? tile.ahead_stride : 0;

  int64_t along = 0;
  const int64_t a_stride = tile.a_stride, b_stride = tile.b_stride;
  const auto add_word = [&](V(&sum)[Rows][Vectors]) FUSED_LAMBDA {
    V right[Vectors];
    FUSED_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      right[v] = read<V>(b + v * kVectorBytes);
      if (Rows > 1 && v < held) right[v] = in_register(right[v]);
    }
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r) {
      V left = splat(read<Word>(a[r] + along));
      if constexpr (Vectors > 1) left = in_register(left);
      FUSED_UNROLL
      for (int v = 0; v < Vectors; ++v) sum[r][v] = Operands::multiply_add(sum[r][v], left, right[v]);
    }

    if constexpr (Kind == kLookaheadTile) __builtin_prefetch(ahead, 0, 2), ahead += ahead_stride;
    if (Kind == kNextRowsTile && along % 64 == 0) {
      FUSED_UNROLL
      for (int r = 0; r < kTileRows; ++r) __builtin_prefetch(tile.next_rows[r] + along, 0, 2);
    }
    along += transposed ? a_stride : sizeof(Real);
    b += b_stride;
  };
  int64_t left = tile.depth;
  for (; left >= chains; left -= chains) {
    FUSED_UNROLL
    for (int chain = 0; chain < chains; ++chain) add_word(sums[chain]);
  }
  if constexpr (chains > 1) {
    for (; left > 0; --left) add_word(sums[0]);
  }

  char* const c = tile.c;
  const char* const addend = tile.addend;
  const int64_t c_stride = tile.c_stride, addend_stride = tile.addend_stride;
  const auto finish = [&](int v, auto count) FUSED_LAMBDA {
    Vec<Real> trailer[Operands::trailer + 1] = {};
    FUSED_UNROLL
    for (int i = 0; i < Operands::trailer; ++i)
      trailer[i] = read<Vec<Real>>(b + i * b_stride + v * kVectorBytes);
    FUSED_UNROLL
    for (int r = 0; r < Rows; ++r) {
      V total = sums[0][r][v];
      FUSED_UNROLL
      for (int chain = 1; chain < chains; ++chain) total += sums[chain][r][v];
      Vec<Real> sum = Operands::finish(total, a[r] + along, trailer);
      if (addend) sum += load<Real>(addend + r * addend_stride, v * kLanes<Real>, count);
      store<Real>(c + r * c_stride, v * kLanes<Real>, sum, count);
    }
  };
  const int last_lanes = tile.last_lanes;
  FUSED_UNROLL
  for (int v = 0; v < Vectors - 1; ++v) finish(v, Full{});
  if (last_lanes == kLanes<Real>) return finish(Vectors - 1, Full{});
  finish(Vectors - 1, last_lanes);
}

template <class Operands>
struct TileTable {
  void (*kernels[kTileKinds][kTileRows][widest_tile(1)])(const Tile&) = {};

  constexpr TileTable() { fill<1, 1>(); }

  template <int Rows, int Vectors>
  constexpr void fill() {
    constexpr int r = Rows - 1, v = Vectors - 1;
    kernels[kPlainTile][r][v] = multiply_tile<Operands, Rows, Vectors, kPlainTile>;
    constexpr bool tall = 2 * Rows > kTileRows;  // lower tiles are bound by loads, and have none to spare
    constexpr TileKind lookahead = tall ? kLookaheadTile : kPlainTile,
                       next = tall && !Operands::trailer ? kNextRowsTile : kPlainTile;
    kernels[kLookaheadTile][r][v] = multiply_tile<Operands, Rows, Vectors, lookahead>;
    kernels[kNextRowsTile][r][v] = multiply_tile<Operands, Rows, Vectors, next>;
    if constexpr (Vectors <= kPanelVectors && Operands::transposes)
      kernels[kTransposedTile][r][v] = multiply_tile<Operands, Rows, Vectors, kTransposedTile>;
    if constexpr (Vectors < widest_tile(Rows)) {
      fill<Rows, Vectors + 1>();
    } else if constexpr (Rows < kTileRows) {
      fill<Rows + 1, 1>();
    }
  }
};

// Deals a Lookahead out to the tiles, evenly over `words` of their depth. Prefetches in bursts between
// tiles would stall as long as the misses that they replace.
class Prefetcher {
 public:
  FUSED_INLINE Prefetcher(const Lookahead* lookahead, int64_t words) {
    if (!lookahead) return;
    next_ = lookahead->spans, end_ = next_ + lookahead->count;
    for (const Lookahead::Span* span = next_; span < end_; ++span) stride_ += span->bytes;
    stride_ = lesser(64, ceil_div(stride_, greater(words, 1)));
  }

  // False once everything has been dealt out.
  FUSED_INLINE bool assign(Tile& tile) {
    if (current_.bytes <= 0 && next_ < end_) current_ = *next_++;
    if (current_.bytes <= 0) return false;
    tile.ahead = current_.data, tile.ahead_stride = stride_;
    current_.data += tile.depth * stride_, current_.bytes -= tile.depth * stride_;
    return true;
  }

 private:
  Lookahead::Span current_{};
  const Lookahead::Span *next_ = nullptr, *end_ = nullptr;
  int64_t stride_ = 0;
};

// A weight's gradient is read once in a long while, so it is far away.
FUSED_INLINE void prefetch_tile(const Tile& tile, int64_t rows, int64_t vectors) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t byte = 0; byte < vectors * kVectorBytes; byte += 64) {
      __builtin_prefetch(tile.c + row * tile.c_stride + byte, 1);
    }
  }
}

template <class Operands>
void multiply(const Product& product, const Panels& b) {
  using Real = typename Operands::Real;
  static constexpr TileTable<Operands> table;
  constexpr int64_t lanes = kLanes<Real>, word = sizeof(Real);
  const int64_t rows = product.rows, depth = ceil_div(product.depth, Operands::per_word);
  if (rows == 0) return;
  const bool transposed = product.a_transposed, backwards = product.backwards;
  const int64_t width = b.vectors * lanes, whole_panels = b.count, tail_columns = b.tail_columns;
  const int64_t panels = whole_panels + (tail_columns > 0), tail_vectors = ceil_div(tail_columns, lanes);

  const int64_t tallest = tallest_tile(whole_panels ? b.vectors : tail_vectors);
  const int64_t row_tiles = rows <= tallest ? 1 : ceil_div(rows, tallest);
  Prefetcher prefetcher(product.lookahead, depth * (panels * row_tiles - 1));
  Tile tile;
  tile.c_stride = product.c.row_stride;
  tile.a_stride = product.a.row_stride;
  // Rows [row, row + height) times panels [first, end), over the depth from k on.
  const auto multiply_strip = [&](int64_t row, int64_t height, int64_t first, int64_t end, int64_t k,
                                  bool accumulate) FUSED_LAMBDA {
    if (transposed) tile.a[0] = product.a.at(k) + row * word;
    for (int64_t r = 0; r < height && !transposed; ++r) tile.a[r] = product.a_row(row + r) + k * word;
    tile.addend_stride = accumulate ? tile.c_stride : 0;
    for (int64_t i = first; i < end; ++i) {
      const int64_t panel = backwards ? panels - 1 - i : i, offset = panel * width * word;
      const bool whole = panel < whole_panels;
      const int64_t vectors = whole ? b.vectors : tail_vectors;
      tile.last_lanes = whole ? lanes : tail_columns - (tail_vectors - 1) * lanes;
      tile.b_stride = whole ? b.depth_stride : b.tail_depth_stride;
      tile.b = (whole ? b.data + panel * b.panel_stride : b.tail) + k * tile.b_stride;
      tile.c = product.c.at(row) + offset;
      tile.addend = accumulate ? tile.c : product.bias ? product.bias + offset : nullptr;
      TileKind kind = kPlainTile;
      if (transposed) {
        kind = kTransposedTile;
        if (accumulate) prefetch_tile(tile, height, vectors);
      } else if (product.a_is_distant && i == 0 && k == 0) {
        kind = kNextRowsTile;
        tile.next_rows = product.a_rows + row + height;
      } else if (prefetcher.assign(tile)) {
        kind = kLookaheadTile;
      }
      table.kernels[kind][height - 1][vectors - 1](tile);
    }
  };
  if (row_tiles == 1 && depth <= b.depth_block) {
    tile.depth = depth;
    return multiply_strip(0, rows, 0, panels, 0, product.accumulate);
  }

  const int64_t depth_blocks = depth <= b.depth_block ? 1 : ceil_div(depth, b.depth_block);
  const int64_t depth_block = depth_blocks == 1   ? depth
                              : Operands::trailer ? b.depth_block
                                                  : ceil_div(depth, depth_blocks);
  // Tiles of even height: a low last one would be bound by loads.
  const int64_t low_height = rows / row_tiles, tall_tiles = rows % row_tiles;
  // A tile of a meets as many panels as stay in the cache before the next tile is fetched.
  const int64_t group = b.distant ? 1 : greater(1, (256 << 10) / greater(1, depth_block * width * word));
  Lookahead next_panel;
  for (int64_t block = 0; block < depth_blocks; ++block) {
    const int64_t number = backwards ? depth_blocks - 1 - block : block;
    const int64_t k = number * (depth_block + Operands::trailer);
    tile.depth = lesser(depth_block, depth - number * depth_block);
    for (int64_t first = 0; first < panels; first += group) {
      if (b.distant && first + 1 < panels) {
        const char* next =
            b.data + (backwards ? panels - 2 - first : first + 1) * b.panel_stride + k * b.depth_stride;
        next_panel = {{{next, tile.depth * b.depth_stride}}, 1};
        prefetcher = Prefetcher(&next_panel, tile.depth * row_tiles);
      }
      for (int64_t row_tile = 0, row = 0; row_tile < row_tiles; ++row_tile) {
        const int64_t height = low_height + (row_tile < tall_tiles);
        multiply_strip(row, height, first, lesser(first + group, panels), k, product.accumulate || block > 0);
        row += height;
      }
    }
  }
}

}  // namespace
}  // namespace fused_rnn::cpu
