// The leaf kernels that exist once per instruction set. Everything that calls them is compiled once, and
// handles memory by address and DType. Free of the STL, because the instruction set files include it.
#pragma once

#include "core/problem.h"
#include "core/program.h"
#include "core/stage.h"

namespace fused_rnn::cpu {

// Rows of `gates` runs of adjacent elements. Strides are in bytes.
struct Block {
  char* data = nullptr;
  int64_t row_stride = 0, gate_stride = 0;
  DType dtype = DType::float32;

  FUSED_INLINE explicit operator bool() const { return data != nullptr; }
  FUSED_INLINE char* at(int64_t row, int64_t gate = 0) const {
    return data + row * row_stride + gate * gate_stride;
  }
  FUSED_INLINE Block from_row(int64_t row) const { return moved(row * row_stride); }
  FUSED_INLINE Block from_gate(int64_t gate) const { return moved(gate * gate_stride); }
  FUSED_INLINE Block from_unit(int64_t unit) const { return moved(unit * size_of(dtype)); }
  // The gates of the first row, seen as rows.
  FUSED_INLINE Block gates_as_rows() const { return {data, gate_stride, 0, dtype}; }

  // Field by field: copying a struct whose pointer has just been changed stalls until that store is done.
  FUSED_INLINE Block moved(int64_t bytes) const {
    return {data ? data + bytes : nullptr, row_stride, gate_stride, dtype};
  }
};

// Rows of a caller's tensor, which may be gathered and strided.
struct Rows {
  Block block;
  const int64_t* index = nullptr;  // row r is the block's row index[r]
  int64_t unit_stride = 1;         // in elements; always 1 in a destination

  FUSED_INLINE Rows(const Block& block = {}, const int64_t* index = nullptr, int64_t unit_stride = 1)
      : block(block), index(index), unit_stride(unit_stride) {}
  FUSED_INLINE explicit operator bool() const { return block.data != nullptr; }
  FUSED_INLINE char* at(int64_t row) const { return block.at(index ? index[row] : row); }
  FUSED_INLINE Rows from_row(int64_t row) const {
    return index ? Rows(block, index + row, unit_stride) : Rows(block.from_row(row), nullptr, unit_stride);
  }
};

// The right operand of a product, cut into panels of whole vectors. Depth counts words: one
// real, or as many narrower values as fill four bytes.
struct Panels {
  const char* data;
  int64_t vectors;              // in a panel: at most MatrixKernels::widest_tile(1)
  int64_t count, tail_columns;  // whole panels, and what is left after them
  int64_t panel_stride, depth_stride;
  const char* tail;  // the last, narrower panel, readable in whole vectors
  int64_t tail_depth_stride;
  int64_t depth_block;  // how much depth to finish, over all columns, before moving on
  bool distant;         // far larger than the cache, so each panel is fetched during the one before
};

// Memory that the passes around a product are about to stream through. The product has time to fetch it.
struct Lookahead {
  struct Span {
    const char* data;
    int64_t bytes;
  };
  Span spans[4];
  int count = 0;
};

constexpr int kMostTileRows = 8, kMostLanes = 16;  // of any instruction set

// c = a b + (c, bias or nothing). c and bias are reals; a has the operand type.
struct Product {
  Block c, a;
  int64_t rows, columns, depth;
  const char* bias = nullptr;
  bool accumulate = false;
  bool a_transposed = false;            // a's rows run along the depth
  bool backwards = false;               // walk b from its end, where the previous product left the cache
  const char* const* a_rows = nullptr;  // the addresses of a's rows, in place of `a`
  bool a_is_distant = false;  // each tile prefetches the next one's rows, so a_rows has kMostTileRows more
  const Lookahead* lookahead = nullptr;
  int64_t a_offset = 0;  // bytes into each row

  FUSED_INLINE const char* a_row(int64_t row) const { return (a_rows ? a_rows[row] : a.at(row)) + a_offset; }
};

struct MatrixKernels {
  DType operand;
  int64_t lanes, tile_rows, panel_vectors, per_word;
  int (*widest_tile)(int64_t rows);  // the vectors that a panel may have if no product has more rows

  void (*multiply)(const Product&, const Panels& b);
  // b's transpose as it lies, in any storage type: `gates` runs of columns / gates rows.
  void (*multiply_by_rows)(const Product&, const Block& b, int64_t gates);
  // Both write panels one after the other, each as wide as its columns need in whole vectors.
  void (*pack)(char* panels, const Block& b, int64_t depth, int64_t columns, int64_t panel_columns);
  void (*pack_rows)(char* panels, const Block& b, int64_t depth, int64_t columns, int64_t panel_columns,
                    int64_t gates);

  // Runs multiply-adds on registers alone, and returns the number of floating-point operations.
  double (*spin)(int64_t rounds);
};

// The depth of an integer operand is cut into blocks, each with a scale of its own. That stands in a few
// words after the block's values: its trailer.
struct ScaledDepth {
  int64_t values, block;  // in all, and in every block but the last
  int64_t per_word, trailer;

  FUSED_INLINE int64_t words() const {
    return ceil_div(values, per_word) + ceil_div(values, block) * trailer;
  }
};

// The longest blocks. int16's error grows with the root of the length, and here is two thirds of TF32's.
constexpr int64_t kInt16Block = 512, kInt8Block = 4096;

// `count` float32 rows or columns that run along the depth, to be multiplied by `balance` and rounded.
struct Rounding {
  Block to, from;  // a row of `to` has a vector to spare
  const char* const* from_rows = nullptr;
  int64_t count;
  ScaledDepth depth;
  const float* balance;
  // int16 only. The scales are multiplied by `gain`. A spread is the share of a block's values that bear its
  // weight, from 1 / length for a lone outlier up to 1, or 0 if any is not finite. Each gets its lowest.
  float gain = 1;
  float* spreads = nullptr;               // columns need none
  float largest_norm = __builtin_inff();  // a row's spread is 0 too if a block's norm exceeds this

  FUSED_INLINE const char* row(int64_t row) const { return from_rows ? from_rows[row] : from.at(row); }
};

// Tiles and panels are shaped as those of the float32 MatrixKernels beside them.
struct IntegerKernels {
  int64_t per_word, trailer, longest_block;
  double speedup;  // over float32
  void (*multiply)(const Product&, const Panels& b);
  void (*round_rows)(const Rounding&);

  // int16 only: int8 weights come rounded.
  void (*round_columns)(const Rounding&, int64_t panel_columns);
  void (*norms_of_rows)(float* norms, const Block& from, int64_t rows, int64_t columns);
  // Adds up absolute values, in whole vectors.
  void (*add_sizes_of_columns)(float* sums, const Block& from, int64_t rows, int64_t columns);

  // Blocks of about one length, in whole vectors.
  FUSED_INLINE ScaledDepth scaled(int64_t depth) const {
    const int64_t block =
        depth <= longest_block ? longest_block : ceil_div(depth, ceil_div(depth, longest_block));
    return {depth, round_up(block, 32), per_word, trailer};
  }
};

// The fields of core/stage.h's Unit, for many units. All reals. `link` also holds `linked`.
struct Stage {
  Block a, e, h, c, peephole, link, kept, next_h, next_c;
  // Adjoints only: d.a and d.e summed over rows. These and d.peephole are padded to whole vectors.
  Block a_sum, e_sum;

  FUSED_INLINE Stage from_row(int64_t r) const {
    return {a.from_row(r),        e.from_row(r),     h.from_row(r),    c.from_row(r),
            peephole.from_row(r), link.from_row(r),  kept.from_row(r), next_h.from_row(r),
            next_c.from_row(r),   a_sum.from_row(r), e_sum.from_row(r)};
  }
};

struct StageKernels {
  using Forward = void (*)(const Stage& u, int64_t rows, int64_t units);
  using Backward = void (*)(const Stage& u, const Stage& d, int64_t rows, int64_t units);
  Forward first, second;
  Backward first_backward, second_backward;
};

// Layer norm over rows that may be shared between threads. Each measures its slice, and once all have,
// applies the result. All reals.
constexpr int64_t kMomentCount = 4;
struct Norm {
  int64_t rows, gates, units;
  int64_t slice, slices;
  Block moments;              // kMomentCount values for each row, with a slice as each "gate"
  Block x, y;                 // y = normal * gain + shift; backward, x is y's adjoint and y receives x's
  Block gain, shift;          // one row
  Block normal, scale;        // kept for the backward pass, or absent
  Block gain_sum, shift_sum;  // backward: gradients to add to, padded to whole vectors. Rows may coincide
};

// Mixes `fresh` into `state`. Backward, `state` holds the adjoint and is left with the fresh value's part,
// and `fresh` receives the old value's.
struct Zoneout {
  int64_t rows, units, first_unit;
  Block state, fresh;
  const uint32_t* keys;  // for each row; null for the expectation
  double rate;
};

// A program's stage of lanes, on some of its columns. All reals.
constexpr int64_t kRegisterBytes = 2048;
struct Lanes {
  const program::Stage& stage;
  const Block* buffers;  // their rows at this step
  char* registers;       // kMostInstructions of them
  int64_t rows, first_column, columns;
  const int64_t* index;  // if present, row r is row index[r] of the caller's buffers
};

struct LaneKernels {
  // to (+)= from (* factor), converting types. An absent `from` is zeros; `factor` is real.
  void (*copy)(const Rows& to, const Rows& from, int64_t rows, int64_t units);
  void (*combine)(const Rows& to, const Rows& from, const Rows& factor, bool add, int64_t rows,
                  int64_t units);
  // to (rows, units) = the transpose of from (units, rows), which has the same type.
  void (*transpose)(const Block& to, const Block& from, int64_t rows, int64_t units);
  // Moves `sums` into `total`, both reals. What rounding loses stays in `sums`, so it counts next time.
  void (*drain)(const Block& total, const Block& sums, bool total_is_new, int64_t rows, int64_t units);
  // Starts to fetch rows that are about to be written.
  void (*claim)(const Rows& to, int64_t rows, int64_t units);
  StageKernels (*stages)(const Spec&);
  void (*measure)(const Norm&), (*normalize)(const Norm&);
  void (*measure_backward)(const Norm&), (*normalize_backward)(const Norm&);
  void (*zoneout)(const Zoneout&), (*zoneout_backward)(const Zoneout&);
  void (*interpret)(const Lanes&);
  void (*sum_rows)(const Block& to, const Block& from, int64_t rows, int64_t units);
  // Reads a buffer once, to measure bandwidth.
  void (*scan)(const char* data, int64_t bytes);
};

struct Kernels {
  const MatrixKernels* matrix;
  const LaneKernels* lane;
};

// Each serves inputs of type `dtype`.
Kernels portable_kernels(DType dtype);
Kernels avx2_kernels(DType dtype);
Kernels avx512_kernels(DType dtype);
Kernels avx512_bf16_kernels(DType dtype);

// int16 for Precision::tf32, and int8. Null for what the instruction set lacks.
const IntegerKernels* portable_integers(Precision precision);
const IntegerKernels* sdot_integers(Precision precision);
const IntegerKernels* avx2_integers(Precision precision);
const IntegerKernels* avx_vnni_integers(Precision precision);
const IntegerKernels* avx512_integers(Precision precision);
const IntegerKernels* avx512_vnni_integers(Precision precision);

}  // namespace fused_rnn::cpu
