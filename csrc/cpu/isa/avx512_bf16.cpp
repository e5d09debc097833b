#include "cpu/simd/tables.h"

namespace fused_rnn::cpu {

Kernels avx512_bf16_kernels(DType dtype) {
  Kernels kernels = avx512_kernels(dtype);
  if (dtype == DType::bfloat16) kernels.matrix = &kMatrixKernels<PairOperands>;
  return kernels;
}

}  // namespace fused_rnn::cpu
