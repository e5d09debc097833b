#include "cuda/blas.h"

#include <dlfcn.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

namespace fused_rnn::cuda {
namespace {

// From cublas_api.h and library_types.h, under the same names less the prefix.
constexpr int kOpN = 0, kOpT = 1;
constexpr int kR32F = 0, kR64F = 1, kR16F = 2, kR16BF = 14;
constexpr int kCompute32F = 68, kCompute64F = 70, kCompute32FFastTf32 = 77;
constexpr int kGemmDefault = -1;
constexpr int kMathDisallowReducedPrecisionReduction = 16;

int type_of(const Matrix& matrix) {
  const DType dtype = matrix.dtype;
  return dtype == DType::float32   ? kR32F
         : dtype == DType::float64 ? kR64F
         : dtype == DType::float16 ? kR16F
                                   : kR16BF;
}

int op_of(const Matrix& matrix) { return matrix.is_transposed ? kOpT : kOpN; }

int compute_type(const Gemm& gemm) {
  if (gemm.a.dtype == DType::float64) return kCompute64F;
  return gemm.a.dtype == DType::float32 && gemm.allow_tf32 ? kCompute32FFastTf32 : kCompute32F;
}

std::string shape_of(const Gemm& gemm) {
  return std::to_string(gemm.m) + " x " + std::to_string(gemm.k) + " x " + std::to_string(gemm.n);
}

}  // namespace

void* require_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(std::string("fused_rnn: this build of torch does not provide ") + name);
}

Blas::Blas(void* library) {
  look_up(gemm_, library, "cublasGemmEx");
  look_up(batched_gemm_, library, "cublasGemmStridedBatchedEx");
  look_up(get_math_mode_, library, "cublasGetMathMode");
  look_up(set_math_mode_, library, "cublasSetMathMode");
  look_up(get_stream_, library, "cublasGetStream_v2");
  look_up(set_stream_, library, "cublasSetStream_v2");
  look_up(set_workspace_, library, "cublasSetWorkspace_v2");
  look_up(status_string_, library, "cublasGetStatusString");
}

void Blas::fail(int status, const std::string& doing) const {
  throw std::runtime_error("fused_rnn: cuBLAS failed " + doing + ": " + status_string_(status));
}

// torch's mode follows its flag for matmul, which does not govern recurrent layers, and lets a split sum be
// finished in a 16-bit result's own type.
Blas::Loan::Loan(const Blas& blas, void* handle, void* workspace, int64_t workspace_bytes)
    : blas_(blas), handle_(handle) {
  int status = blas.get_stream_(handle, &stream_);
  if (!status) status = blas.get_math_mode_(handle, &math_mode_);
  if (status) blas.fail(status, "to read its handle");
  status = blas.set_math_mode_(handle, kMathDisallowReducedPrecisionReduction);
  if (!status) status = blas.set_workspace_(handle, workspace, workspace_bytes);
  if (!status) return;
  give_back();
  blas.fail(status, "to set up its handle");
}

// Setting the stream, even to the same one, is what resets the workspace. Only a bad handle fails these.
void Blas::Loan::give_back() const {
  blas_.set_stream_(handle_, stream_);
  blas_.set_math_mode_(handle_, math_mode_);
}

// cuBLAS is column-major, so it is asked for the transpose: b's transpose times a's.
void Blas::Loan::multiply(const Gemm& gemm) const {
  const auto& [a, b, c, m, n, k, batches, accumulate, allow_tf32] = gemm;
  if (std::max({m, n, k, a.stride, b.stride, c.stride}) > std::numeric_limits<int>::max()) {
    throw std::runtime_error("fused_rnn: a " + shape_of(gemm) + " product is too large for cuBLAS");
  }
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const auto scalar = [&](int value) -> const void* {
    if (gemm.a.dtype == DType::float64) return &kDoubles[value];
    return &kFloats[value];
  };
  const int compute = compute_type(gemm);
  int status;
  if (batches == 1) {
    status = blas_.gemm_(handle_, op_of(b), op_of(a), int(n), int(m), int(k), scalar(1), b.data, type_of(b),
                         int(b.stride), a.data, type_of(a), int(a.stride), scalar(accumulate), c.data,
                         type_of(c), int(c.stride), compute, kGemmDefault);
  } else {
    status = blas_.batched_gemm_(handle_, op_of(b), op_of(a), int(n), int(m), int(k), scalar(1), b.data,
                                 type_of(b), int(b.stride), b.batch_stride, a.data, type_of(a), int(a.stride),
                                 a.batch_stride, scalar(accumulate), c.data, type_of(c), int(c.stride),
                                 c.batch_stride, batches, compute, kGemmDefault);
  }
  if (status) blas_.fail(status, "on a " + shape_of(gemm) + " product");
}

}  // namespace fused_rnn::cuda
