// Stands in for fused_rnn._C_cuda, and takes over the ops for CPU tensors.
#include <dlfcn.h>

#include <cstring>

#include "binding/cuda_backend.h"
#include "cuda/blas.h"
#include "machine.h"

namespace fused_rnn::binding {
namespace {

cuda::Limits machine_limits;
int64_t call_count = 0;
bool allow_tf32 = false;  // the modules ask for it only for CUDA tensors

void* this_library() {
  Dl_info info;
  dladdr(&machine_limits, &info);
  return dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

class HostGpu final : public cuda::Device {
 public:
  explicit HostGpu(const Tensor&) {}

  const cuda::Limits& limits() const override { return machine_limits; }

  // Exactly the size asked for, and full of NaNs.
  void* allocate(int64_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, 256, bytes)) fail("CUDA out of memory");
    return std::memset(buffers_.emplace_back(data, std::free).get(), 0xff, bytes);
  }
  void release() override { buffers_.clear(); }

  void fill(void* data, uint8_t byte, int64_t bytes) override {
    ++call_count;
    std::memset(data, byte, bytes);
  }

  void multiply(const cuda::Gemm& gemm) override {
    static const cuda::Blas blas(this_library());
    int math_mode = 3;  // as after torch.set_float32_matmul_precision("high"), which must not reach us
    ++call_count;
    blas.multiply(&math_mode, gemm);
    if (math_mode != 3) fail("the handle's math mode was not restored");
  }

 private:
  void launch_entry(const void* entry, const cuda::Launch& shape, const void* params) override {
    ++call_count;
    cuda::host::run(entry, shape, params, machine_limits);
  }

  std::vector<std::unique_ptr<void, void (*)(void*)>> buffers_;
};

struct HostBackend : CudaBackend<HostGpu> {
  using CudaBackend::CudaBackend;

  void forward(Layer layer) {
    layer.allow_tf32 = allow_tf32;
    CudaBackend::forward(layer);
  }
  void backward(Layer layer, const LayerGradients& gradients) {
    layer.allow_tf32 = allow_tf32;
    CudaBackend::backward(layer, gradients);
  }

  // A result that no kernel writes is then a NaN.
  void prepare(const Tensor& fresh) {
    if (fresh.numel()) std::memset(fresh.data_ptr(), 0xff, fresh.numel() * fresh.element_size());
  }
};

void set_limits(int architecture, int multiprocessors, int shared_bytes, int64_t chunk_bytes) {
  machine_limits = {architecture, multiprocessors, shared_bytes, true, {}, chunk_bytes};
  for (int size = 1; size <= cuda::kMaxClusterSize && architecture >= 90; ++size) {
    machine_limits.clusters[size] = multiprocessors / size;
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_rnn, CPU, library) {
  library.impl("forward", TORCH_BOX(&forward<HostBackend>));
  library.impl("backward", TORCH_BOX(&backward<HostBackend>));
}

PYBIND11_MODULE(cuda_on_host, module) {
  using pybind11::arg;
  module.def("set_limits", set_limits, arg("architecture"), arg("multiprocessors"), arg("shared_bytes"),
             arg("chunk_bytes"));
  module.def("allow_tf32", [](bool allowed) { allow_tf32 = allowed; });
  module.def("lose_messages", cuda::host::lose_messages);
  module.def("call_count", [] { return call_count; });
  define_planner(module, [](int) { return machine_limits; });
}

}  // namespace fused_rnn::binding
