// Defines the ops, and implements them on the CPU.
#include "binding/ops.h"
#include "cpu/passes/passes.h"
#include "cpu/runtime/pages.h"

namespace fused_rnn::binding {
namespace {

class CpuBackend {
 public:
  static constexpr bool kIsCuda = false;

  explicit CpuBackend(const Tensor&) {}

  void prepare(const Tensor& fresh) {
    cpu::prefer_huge_pages(fresh.data_ptr(), fresh.numel() * fresh.element_size());
  }
  void forward(std::span<const Layer> layers) { cpu::forward(layers, pool_size_); }
  void backward(const Layer& layer, const LayerGradients& gradients) {
    cpu::backward(layer, gradients, pool_size_);
  }

 private:
  const int pool_size_ = torch::stable::get_num_threads();
};

}  // namespace

STABLE_TORCH_LIBRARY(fused_rnn, library) {
  library.def(kForwardSchema);
  library.def(kBackwardSchema);
}

STABLE_TORCH_LIBRARY_IMPL(fused_rnn, CPU, library) {
  library.impl("forward", TORCH_BOX(&forward<CpuBackend>));
  library.impl("backward", TORCH_BOX(&backward<CpuBackend>));
}

}  // namespace fused_rnn::binding
