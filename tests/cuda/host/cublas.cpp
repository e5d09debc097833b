// The cuBLAS entry points that csrc/cuda/blas.cpp looks up, as cuBLAS documents them: column-major, and
// strict about their arguments.
#include <algorithm>
#include <vector>

#include "cublas.h"
#include "formats.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using namespace fused_rnn::cuda::host;

enum { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_PEDANTIC = 69, COMPUTE_64F = 70, COMPUTE_32F_FAST_TF32 = 77 };
enum { SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum { TF32_TENSOR_OP_MATH = 3, DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };

double load(const void* data, int type, int64_t index) {
  if (type == CUDA_R_64F) return static_cast<const double*>(data)[index];
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == CUDA_R_16F ? float_of_half(bits) : float_of_bits(uint32_t(bits) << 16);
}

void store(void* data, int type, int64_t index, double value) {
  if (type == CUDA_R_64F) {
    static_cast<double*>(data)[index] = value;
  } else if (type == CUDA_R_32F) {
    static_cast<float*>(data)[index] = float(value);
  } else {
    static_cast<uint16_t*>(data)[index] =
        (type == CUDA_R_16F ? round_to_half : round_to_bfloat16)(float(value));
  }
}

bool is_supported(int compute, int a, int b, int c) {
  if (a != b) return false;
  if (compute == COMPUTE_64F) return a == CUDA_R_64F && c == a;
  if (compute == COMPUTE_32F_FAST_TF32) return a == CUDA_R_32F && c == a;
  return (compute == COMPUTE_32F || compute == COMPUTE_32F_PEDANTIC) && a != CUDA_R_64F &&
         (c == a || c == CUDA_R_32F);
}

// (count, k), with k contiguous.
std::vector<double> gather(const void* data, int type, int64_t first, int count, int64_t stride, int k,
                           int64_t k_stride, bool tf32) {
  std::vector<double> values(int64_t(count) * k);
  for (size_t i = 0; i < values.size(); ++i) {
    const double value = load(data, type, first + i / k * stride + i % k * k_stride);
    values[i] = tf32 ? round_to_tf32(float(value)) : value;
  }
  return values;
}

__attribute__((no_sanitize("address", "undefined"))) double dot(const double* a, const double* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

EXPORT int cublasGemmStridedBatchedEx(void* handle, int op_a, int op_b, int m, int n, int k,
                                      const void* alpha, const void* a, int a_type, int lda,
                                      long long stride_a, const void* b, int b_type, int ldb,
                                      long long stride_b, const void* beta, void* c, int c_type, int ldc,
                                      long long stride_c, int batches, int compute, int algorithm) {
  if (std::min({m, n, k, batches}) < 1 || lda < (op_a ? k : m) || ldb < (op_b ? n : k) || ldc < m ||
      algorithm != -1) {
    return INVALID_VALUE;
  }
  if (!is_supported(compute, a_type, b_type, c_type)) return NOT_SUPPORTED;
  const auto& [mode, stream, workspace, workspace_bytes] = *static_cast<BlasHandle*>(handle);
  if (!workspace) return NOT_SUPPORTED;  // with the default one, bits might not repeat
  std::fill_n(static_cast<char*>(workspace), workspace_bytes, 0);
  // cuBLAS would be free to add partial sums in 16 bits, so the twin refuses.
  if ((c_type == CUDA_R_16F || c_type == CUDA_R_16BF) && !(mode & DISALLOW_REDUCED_PRECISION_REDUCTION))
    return NOT_SUPPORTED;
  const bool mode_lowers =
      compute == COMPUTE_32F && mode % DISALLOW_REDUCED_PRECISION_REDUCTION == TF32_TENSOR_OP_MATH;
  const bool tf32 = a_type == CUDA_R_32F && (compute == COMPUTE_32F_FAST_TF32 || mode_lowers);
  const int scalar_type = compute == COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F;
  const double scale = load(alpha, scalar_type, 0), keep = load(beta, scalar_type, 0);
  for (int batch = 0; batch < batches; ++batch) {
    const auto rows = gather(a, a_type, batch * stride_a, m, op_a ? lda : 1, k, op_a ? 1 : lda, tf32);
    const auto columns = gather(b, b_type, batch * stride_b, n, op_b ? 1 : ldb, k, op_b ? ldb : 1, tf32);
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        const int64_t index = batch * stride_c + i + j * ldc;
        const double product = scale * dot(&rows[i * k], &columns[j * k], k);
        store(c, c_type, index, keep == 0 ? product : product + keep * load(c, c_type, index));
      }
    }
  }
  return SUCCESS;
}

EXPORT int cublasGemmEx(void* handle, int op_a, int op_b, int m, int n, int k, const void* alpha,
                        const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                        const void* beta, void* c, int c_type, int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                                    beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

EXPORT int cublasGetMathMode(BlasHandle* handle, int* mode) {
  *mode = handle->math_mode;
  return SUCCESS;
}

EXPORT int cublasSetMathMode(BlasHandle* handle, int mode) {
  handle->math_mode = mode;
  return SUCCESS;
}

EXPORT int cublasGetStream_v2(BlasHandle* handle, void** stream) {
  *stream = handle->stream;
  return SUCCESS;
}

EXPORT int cublasSetStream_v2(BlasHandle* handle, void* stream) {
  *handle = {handle->math_mode, stream};
  return SUCCESS;
}

EXPORT int cublasSetWorkspace_v2(BlasHandle* handle, void* workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256) return INVALID_VALUE;
  handle->workspace = workspace;
  handle->workspace_bytes = bytes;
  return SUCCESS;
}

EXPORT const char* cublasGetStatusString(int status) {
  return status == NOT_SUPPORTED ? "not supported" : "invalid value";
}
