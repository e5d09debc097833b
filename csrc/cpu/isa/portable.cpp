#include "cpu/simd/tables.h"

namespace fused_rnn::cpu {

Kernels portable_kernels(DType dtype) {
  return dtype == DType::float64 ? kRealKernels<double> : kRealKernels<float>;
}

}  // namespace fused_rnn::cpu
