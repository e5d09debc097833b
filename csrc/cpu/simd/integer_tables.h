// Gathers the integer kernels for the instruction set of the including file.
#pragma once

#include "cpu/simd/multiply.h"
#include "cpu/simd/quantize.h"

namespace fused_rnn::cpu {
namespace {

// Two multiply-adds issue in a cycle, or four of the simpler instructions that stand in for one.
template <class Operands>
constexpr double kSpeedup =
    Operands::per_word / (Operands::instructions > 1 ? 0.6 * Operands::instructions : 1);

constexpr IntegerKernels kInt8Kernels{
    .per_word = Int8Operands::per_word,
    .trailer = Int8Operands::trailer,
    .longest_block = kInt8Block,
    .speedup = kSpeedup<Int8Operands>,
    .multiply = multiply<Int8Operands>,
    .round_rows = round_rows_to_int8,
};

#ifdef __AVX2__
constexpr IntegerKernels kInt16Kernels{
    .per_word = Int16Operands::per_word,
    .trailer = Int16Operands::trailer,
    .longest_block = kInt16Block,
    .speedup = kSpeedup<Int16Operands>,
    .multiply = multiply<Int16Operands>,
    .round_rows = round_rows_to_int16,
    .round_columns = round_columns_to_int16,
    .norms_of_rows = norms_of_rows,
    .add_sizes_of_columns = add_sizes_of_columns,
};
#endif

inline const IntegerKernels* integer_kernels(Precision precision) {
#ifdef __AVX2__
  if (precision == Precision::tf32) return &kInt16Kernels;
#endif
  return precision == Precision::int8 ? &kInt8Kernels : nullptr;
}

}  // namespace
}  // namespace fused_rnn::cpu
