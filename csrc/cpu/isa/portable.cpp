#include "cpu/simd/integer_tables.h"
#include "cpu/simd/tables.h"

namespace fused_rnn::cpu {

Kernels portable_kernels(DType dtype) {
  return dtype == DType::float64 ? kRealKernels<double> : kRealKernels<float>;
}

const IntegerKernels* portable_integers(Precision precision) { return integer_kernels(precision); }

}  // namespace fused_rnn::cpu
