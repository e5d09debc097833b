// Moves rows between the caller's tensors and the working buffers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

// Copies elements that are not adjacent.
template <class Storage>
void gather(Storage* to, const char* from, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = read<Storage>(from + i * stride * int64_t(sizeof(Storage)));
}

template <class Real, class To, class From>
void combine_typed(const Rows to, const Rows from, const Rows factor, bool add, int64_t rows, int64_t units) {
  constexpr int64_t run = 256;
  const int64_t stride = from ? from.unit_stride : 0;
  From gathered[run];
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < units; first += run) {
      const int64_t size = lesser(run, units - first);
      char* target = to.at(row) + first * sizeof(To);
      const char* source = from ? from.at(row) + first * stride * int64_t(sizeof(From)) : nullptr;
      const char* factors = factor ? factor.at(row) + first * sizeof(Real) : nullptr;
      Vec<Real> repeated{};
      if (stride == 0) {
        if (source) repeated = splat(load<Real, From>(source, 0, 1)[0]);
      } else if (stride != 1) {
        gather(gathered, source, stride, size);
        source = reinterpret_cast<const char*>(gathered);
      }
      for_vectors<kLanes<Real>>(size, [&](int64_t u, auto count) FUSED_LAMBDA {
        Vec<Real> value = stride ? load<Real, From>(source, u, count) : repeated;
        if (factors) value *= load<Real>(factors, u, count);
        if (add) value += load<Real, To>(target, u, count);
        store<To>(target, u, value, count);
      });
    }
  }
}

template <class Real>
void combine(const Rows& to, const Rows& from, const Rows& factor, bool add, int64_t rows, int64_t units) {
  visit_storage<Real>(to.block.dtype, [&](auto to_type) {
    visit_storage<Real>(from.block.dtype, [&](auto from_type) {
      combine_typed<Real, decltype(to_type), decltype(from_type)>(to, from, factor, add, rows, units);
    });
  });
}

// Whole squares, and then the two edges in smaller ones: a part of a square would cost as much as all of it.
template <class Element, int Side>
void transpose_in_squares(const Block to, const Block from, int64_t rows, int64_t units) {
  constexpr int size = sizeof(Element), smaller = Side > 4 ? Side / 2 : 1;
  using Line = typename VectorOf<Element, Side>::type;
  const int64_t square_rows = rows - rows % Side, square_units = units - units % Side;
  const auto move_square = [&](int64_t row, int64_t unit) FUSED_LAMBDA {
    Line square[Side];
    FUSED_UNROLL
    for (int i = 0; i < Side; ++i) square[i] = read<Line>(from.at(unit + i) + row * size);
    transpose(square);
    FUSED_UNROLL
    for (int i = 0; i < Side; ++i) write(to.at(row + i) + unit * size, square[i]);
  };
  if (rows > units) {  // the longer side is the inner loop
    for (int64_t unit = 0; unit < square_units; unit += Side) {
      for (int64_t row = 0; row < square_rows; row += Side) move_square(row, unit);
    }
  } else {
    for (int64_t row = 0; row < square_rows; row += Side) {
      for (int64_t unit = 0; unit < square_units; unit += Side) move_square(row, unit);
    }
  }
  if constexpr (Side > 1) {
    if (square_rows > 0 && square_units < units)
      transpose_in_squares<Element, smaller>(to.from_unit(square_units), from.from_row(square_units),
                                             square_rows, units - square_units);
    if (square_rows < rows)
      transpose_in_squares<Element, smaller>(to.from_row(square_rows), from.from_unit(square_rows),
                                             rows - square_rows, units);
  }
}

template <class Real>
void copy_transposed(const Block& to, const Block& from, int64_t rows, int64_t units) {
  const int64_t size = size_of(to.dtype);
  if ((rows == 1 && from.row_stride == size) || (units == 1 && to.row_stride == size))
    return void(memcpy(to.data, from.data, rows * units * size));
  size == 2 ? transpose_in_squares<uint16_t, kLanes<Real>>(to, from, rows, units)
            : transpose_in_squares<Real, kLanes<Real>>(to, from, rows, units);
}

template <class Real>
void drain(const Block& total, const Block& sums, bool total_is_new, int64_t rows, int64_t units) {
  using V = Vec<Real>;
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors<kLanes<Real>>(units, [&](int64_t u, auto count) FUSED_LAMBDA {
      const V before = total_is_new ? V{} : load<Real>(total.at(row), u, count);
      const V addend = load<Real>(sums.at(row), u, count), after = before + addend;
      store<Real>(total.at(row), u, after, count);
      // An infinite total must not leave a NaN behind.
      store<Real>(sums.at(row), u, after - after == 0 ? addend - (after - before) : V{}, count);
    });
  }
}

inline void claim(const Rows& to, int64_t rows, int64_t units) {
  const int64_t bytes = units * size_of(to.block.dtype);
  for (int64_t row = 0; row < rows; ++row) {
    const char* data = to.at(row);
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(data + byte, 1);
  }
}

template <class Real, class To, class From>
void copy_typed(const Rows to, const Rows from, int64_t rows, int64_t units) {
  for (int64_t row = 0; row < rows; ++row) {
    char* target = to.at(row);
    const char* source = from.at(row);
    for_vectors<kLanes<Real>>(units, [&](int64_t u, auto count) FUSED_LAMBDA {
      if constexpr (kSame<To, From> && sizeof(To) == 2) {
        write_lanes(target + 2 * u, read_lanes<Halves>(source + 2 * u, count), count);
      } else {
        store<To>(target, u, load<Real, From>(source, u, count), count);
      }
    });
  }
}

template <class Real>
void copy(const Rows& to, const Rows& from, int64_t rows, int64_t units) {
  if (!from || from.unit_stride != 1) return combine<Real>(to, from, {}, false, rows, units);
  visit_storage<Real>(to.block.dtype, [&](auto to_type) {
    visit_storage<Real>(from.block.dtype, [&](auto from_type) {
      copy_typed<Real, decltype(to_type), decltype(from_type)>(to, from, rows, units);
    });
  });
}

}  // namespace
}  // namespace fused_rnn::cpu
