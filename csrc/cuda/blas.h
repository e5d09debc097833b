// The few cuBLAS entry points that the schedules use. They are looked up in a library that is already
// loaded, so the build needs no cuBLAS and the handle always meets the library that made it.
#pragma once

#include "cuda/device.h"

namespace fused_rnn::cuda {

// Searches a handle from dlopen and the libraries it depends on. Throws if the symbol is not there.
void* require_symbol(void* library, const char* name);

template <class Function>
void look_up(Function*& function, void* library, const char* name) {
  function = reinterpret_cast<Function*>(require_symbol(library, name));
}

class Blas {
 public:
  explicit Blas(void* library);
  // On the handle's stream. The handle must be this thread's own; its settings end as they began.
  void multiply(void* handle, const Gemm& gemm) const;

 private:
  // Every enum of cublas_api.h is passed as an int.
  int (*gemm_)(void* handle, int op_a, int op_b, int m, int n, int k, const void* alpha, const void* a,
               int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c, int c_type,
               int ldc, int compute_type, int algorithm);
  int (*batched_gemm_)(void* handle, int op_a, int op_b, int m, int n, int k, const void* alpha,
                       const void* a, int a_type, int lda, long long stride_a, const void* b, int b_type,
                       int ldb, long long stride_b, const void* beta, void* c, int c_type, int ldc,
                       long long stride_c, int batches, int compute_type, int algorithm);
  int (*get_math_mode_)(void* handle, int* mode);
  int (*set_math_mode_)(void* handle, int mode);
  const char* (*status_string_)(int status);

  void check(int status, const Gemm& gemm) const;
};

}  // namespace fused_rnn::cuda
