// Where the words of a packed matrix lie.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace fused_rnn::cpu {

constexpr int64_t kPackedDepthBlock = 1024;
constexpr int64_t kDistantBytes = 3 << 20;

// Few rows get wider panels, all about alike. Otherwise a last panel of one vector is bound by loads, so
// small matrices that would have one use narrower panels.
inline int64_t panel_vectors(const MatrixKernels& kernels, int64_t columns, int64_t rows) {
  const int64_t vectors = ceil_div(columns, kernels.lanes), widest = kernels.widest_tile(rows);
  if (widest > kernels.panel_vectors) return ceil_div(vectors, ceil_div(vectors, widest));
  return vectors <= 2 * kernels.tile_rows && vectors % kernels.panel_vectors == 1 && vectors % 2 == 0
             ? 2
             : kernels.panel_vectors;
}

// Panels one after the other, each as wide as its columns need in whole vectors.
struct PanelGrid {
  char* data = nullptr;
  int64_t columns, words;  // to a column, trailers included
  int64_t vectors, lanes, word_bytes;
  int64_t depth_block = kPackedDepthBlock;

  static PanelGrid of_integers(const ScaledDepth& depth, int64_t columns, int64_t vectors, int64_t lanes) {
    return {nullptr, columns, depth.words(), vectors, lanes, 4, depth.block / depth.per_word};
  }

  int64_t width() const { return vectors * lanes; }
  int64_t bytes() const { return round_up(columns, lanes) * words * word_bytes; }

  // A column's words as rows.
  Block column(int64_t number) const {
    const int64_t first = number - number % width();
    return {data + (first * words + number - first) * word_bytes,
            round_up(std::min(width(), columns - first), lanes) * word_bytes};
  }

  // `count` columns that start with a panel, or lie within one.
  Panels panels(int64_t first, int64_t count) const {
    const int64_t whole = count / width(), tail = count - whole * width();
    const Block last = column(first + count - tail);
    return {.data = data + first * words * word_bytes,
            .vectors = vectors,
            .count = whole,
            .tail_columns = tail,
            .panel_stride = width() * words * word_bytes,
            .depth_stride = width() * word_bytes,
            .tail = last.data,
            .tail_depth_stride = last.row_stride,
            .depth_block = depth_block};
  }

  // fill(first, count) gives the words of one panel's columns as rows of reals. `kernels` only moves them.
  template <class Fill>
  void pack(const MatrixKernels& kernels, Fill fill) const {
    for (int64_t first = 0; first < columns; first += width()) {
      const int64_t count = std::min(width(), columns - first);
      kernels.pack_rows(column(first).data, fill(first, count), words, count, width(), 1);
    }
  }
};

// Runs of a grid's columns, which together are a product's.
class Pieces {
 public:
  // There is room for a run in each of four gates of this many grids.
  static constexpr int64_t kMostParts = 8;

  Pieces() {}  // leaves the list uninitialised
  void clear() { count_ = 0, columns_ = 0; }

  // `count` of the grid's columns from `first` on are the product's from `column` on.
  void append(const PanelGrid& grid, int64_t first, int64_t count, int64_t column) {
    const int64_t head = std::min(count, round_up(first, grid.width()) - first);
    if (head > 0) list_[count_++] = {grid.panels(first, head), column};
    if (count > head) list_[count_++] = {grid.panels(first + head, count - head), column + head};
    columns_ += count;
    for (int i = 0; i < count_; ++i)
      list_[i].panels.distant = columns_ * grid.words * grid.word_bytes > kDistantBytes;
  }

  void multiply(void (*kernel)(const Product&, const Panels&), const Product& product) const {
    if (count_ == 1) return kernel(product, list_[0].panels);
    Product part = product;
    for (int i = 0; i < count_; ++i) {
      const Piece& piece = list_[product.backwards ? count_ - 1 - i : i];
      part.c = product.c.from_unit(piece.column);
      if (product.bias) part.bias = product.bias + piece.column * size_of(product.c.dtype);
      kernel(part, piece.panels);
      part.a_is_distant = false, part.lookahead = nullptr;
    }
  }

 private:
  struct Piece {
    Panels panels;
    int64_t column;  // in the product
  };
  Piece list_[2 * 4 * kMostParts];
  int count_ = 0;
  int64_t columns_ = 0;
};

}  // namespace fused_rnn::cpu
