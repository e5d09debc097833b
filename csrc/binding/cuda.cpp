// fused_rnn._C_cuda: implements the ops on CUDA, with torch's stream, allocator and cuBLAS handle.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <chrono>

#include "binding/cuda_backend.h"
#include "cuda/blas.h"
#include "cuda/runtime.h"

namespace fused_rnn::binding {
namespace {

// Found at run time, so that this file builds under a torch without CUDA.
class TorchCuda {
 public:
  static const TorchCuda& get() {
    static const TorchCuda found(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD));
    return found;
  }

  void* stream(int device) const {
    void* stream = nullptr;
    if (get_stream_(device, &stream) != AOTI_TORCH_SUCCESS)
      fail("torch gave no stream for CUDA device ", device);
    return stream;
  }

  // Set to the current stream, and before torch 2.15 to torch's workspace. Null if it cannot be made.
  void* blas_handle() const {
    void* handle = nullptr;
    return get_blas_handle_(&handle) == AOTI_TORCH_SUCCESS ? handle : nullptr;
  }

  const cuda::Blas blas;

 private:
  explicit TorchCuda(void* library) : blas(loaded(library)) {
    cuda::look_up(get_stream_, library, "aoti_torch_get_current_cuda_stream");
    cuda::look_up(get_blas_handle_, library, "torch_get_current_cuda_blas_handle");
  }

  static void* loaded(void* library) {
    if (!library) fail("the CUDA kernels need a CUDA build of torch");
    return library;
  }

  AOTITorchError (*get_stream_)(int32_t device, void** stream);
  AOTITorchError (*get_blas_handle_)(void** handle);
};

class TorchGpu final : public cuda::Device {
 public:
  static cuda::Scheduler& scheduler(int index) { return cuda::Scheduler::of(index); }

  explicit TorchGpu(int index) : index_(index), guard_(index_), stream_(TorchCuda::get().stream(index_)) {
    cuda::runtime::select_device(index_);
    limits_ = &cuda::runtime::limits_of(index_);
  }

  const cuda::Limits& limits() const override { return *limits_; }

  // Small buffers share a tensor, because each costs microseconds of host time.
  void* allocate(int64_t bytes) override {
    constexpr int64_t kSharedBytes = 256 << 10;
    bytes = round_up(bytes, 256);
    if (bytes > kSharedBytes / 2) return new_tensor(bytes);
    if (bytes > spare_bytes_) {
      spare_ = new_tensor(kSharedBytes);
      spare_bytes_ = kSharedBytes;
    }
    spare_bytes_ -= bytes;
    return spare_ + spare_bytes_;
  }

  // torch's allocator hands the memory only to later work on the same stream.
  void release() override {
    if (blas_) {
      blas_.reset();
      TorchCuda::get().blas_handle();  // for whoever has kept the handle, and expects torch's workspace
    }
    tensors_.clear();
    spare_bytes_ = 0;
  }

  void fill(void* data, uint8_t byte, int64_t bytes) override {
    cuda::runtime::fill(stream_, data, byte, bytes);
  }

  void multiply(const cuda::Gemm& gemm) override {
    if (!blas_) {
      const int64_t bytes = limits_->architecture >= 90 ? 32 << 20 : 4 << 20;  // as cuBLAS recommends
      void* workspace = allocate(bytes);
      void* handle = TorchCuda::get().blas_handle();
      if (!handle) fail("torch could not make a cuBLAS handle; is the GPU out of memory?");
      blas_.emplace(TorchCuda::get().blas, handle, workspace, bytes);
    }
    blas_->multiply(gemm);
  }

  bool is_capturing() override { return cuda::runtime::is_capturing(stream_); }

  std::shared_ptr<void> hold(int64_t bytes) override {
    const auto tensor =
        std::make_shared<Tensor>(binding::allocate(Array::dense({bytes}, Element::byte, index_)));
    return {tensor, tensor->data_ptr()};
  }

  void transfer(void* to, const void* from, int64_t bytes) override {
    cuda::runtime::transfer(stream_, to, from, bytes);
  }

  double finish() override {
    cuda::runtime::finish(stream_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  std::string description() const override { return cuda::runtime::device_description(index_); }

 private:
  void launch_entry(const void* entry, const cuda::Launch& shape, const void* params) override {
    cuda::runtime::launch(index_, stream_, entry, shape, params);
  }

  char* new_tensor(int64_t bytes) {
    return static_cast<char*>(
        tensors_.emplace_back(binding::allocate(Array::dense({bytes}, Element::byte, index_))).data_ptr());
  }

  const int index_;
  const torch::stable::accelerator::DeviceGuard guard_;
  void* const stream_;
  const cuda::Limits* limits_;
  std::vector<Tensor> tensors_;
  std::optional<cuda::Blas::Loan> blas_;  // its workspace is one of the tensors
  char* spare_ = nullptr;
  int64_t spare_bytes_ = 0;
};

std::string mismatch(int device) {
  if (const std::string reason = cuda::runtime::driver_mismatch(); !reason.empty()) return reason;
  const torch::stable::accelerator::DeviceGuard guard(device);
  return cuda::runtime::device_mismatch(device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_rnn, CUDA, library) {
  library.impl("forward", TORCH_BOX(&forward<CudaBackend<TorchGpu>>));
  library.impl("backward", TORCH_BOX(&backward<CudaBackend<TorchGpu>>));
  library.impl("run_program", TORCH_BOX(&run_program<CudaBackend<TorchGpu>>));
}

PYBIND11_MODULE(_C_cuda, module) {
  module.attr("build") = cuda::runtime::build_description();
  module.def("find_symbols", [] { TorchCuda::get(); });
  module.def("mismatch", mismatch);
  define_scheduler<TorchGpu>(module);
}

}  // namespace fused_rnn::binding
