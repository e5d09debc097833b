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

  // Borrows a handle, which must be this thread's own, for products on its stream. Afterwards the handle has
  // its old math mode and cuBLAS's default workspace, so the memory may be freed.
  class Loan {
   public:
    // Streams that share the default workspace can get different bits from run to run.
    Loan(const Blas& blas, void* handle, void* workspace, int64_t workspace_bytes);
    ~Loan() { give_back(); }
    Loan(const Loan&) = delete;

    void multiply(const Gemm& gemm) const;

   private:
    void give_back() const;

    const Blas& blas_;
    void* const handle_;
    void* stream_ = nullptr;
    int math_mode_ = 0;
  };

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
  int (*get_stream_)(void* handle, void** stream);
  int (*set_stream_)(void* handle, void* stream);
  int (*set_workspace_)(void* handle, void* workspace, size_t bytes);
  const char* (*status_string_)(int status);

  [[noreturn]] void fail(int status, const std::string& doing) const;
};

}  // namespace fused_rnn::cuda
