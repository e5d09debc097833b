// Stands in for fused_rnn._C_cuda, and takes over the ops for CPU tensors.
#include <dlfcn.h>
#include <pybind11/stl.h>

#include <cstring>
#include <set>

#include "binding/cuda_backend.h"
#include "cublas.h"
#include "cuda/blas.h"
#include "machine.h"

namespace fused_rnn::binding {
namespace {

// A launch is of the kind "cluster", "grid" or "plain".
std::string kind_of(const cuda::Launch& shape) {
  return shape.cluster_size ? "cluster" : shape.cooperative ? "grid" : "plain";
}

// The card that every device index names, and what the tests do to it and ask of it.
struct Card {
  int number = 0;
  cuda::Limits limits;
  bool is_capturing = false;
  std::string fault, faulty_kind;  // an empty kind means all
  std::map<std::string, double> launch_seconds;

  double clock = 0;
  // Outside proofs: "calls", "waits", each kind of launch, and "unproved" for kernels that no proof has run.
  std::map<std::string, int64_t> counts;
  std::set<std::pair<const void*, std::string>> proved;
} card;
std::mutex card_mutex;
bool allow_tf32 = false;  // the modules ask for it only for CUDA tensors

void* this_library() {
  Dl_info info;
  dladdr(&card, &info);
  return dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

class HostGpu final : public cuda::Device {
 public:
  static cuda::Scheduler& scheduler(int) { return cuda::Scheduler::of(card.number); }

  explicit HostGpu(int) {}

  const cuda::Limits& limits() const override { return card.limits; }

  void* allocate(int64_t bytes) override { return buffers_.emplace_back(fresh(bytes)).get(); }

  // Only a proof holds memory, which is how the counts know of one.
  std::shared_ptr<void> hold(int64_t bytes) override {
    const auto buffer = std::make_shared<std::pair<std::shared_ptr<void>, Token>>(fresh(bytes), proof_);
    return {buffer, buffer->first.get()};
  }

  void release() override {
    blas_.reset();
    if (handle_ != kTorchsHandle) std::terminate();
    buffers_.clear();
  }

  void fill(void* data, uint8_t byte, int64_t bytes) override {
    count("calls");
    std::memset(data, byte, bytes);
  }

  void multiply(const cuda::Gemm& gemm) override {
    static const cuda::Blas blas(this_library());
    if (!blas_) blas_.emplace(blas, &handle_, allocate(kWorkspaceBytes), kWorkspaceBytes);
    count("calls");
    blas_->multiply(gemm);
    if (card.fault == "wrong_product") std::memset(gemm.c.data, 0x3f, size_of(gemm.c.dtype));
  }

  bool is_capturing() override { return card.is_capturing; }

  void transfer(void* to, const void* from, int64_t bytes) override {
    finish();
    std::memcpy(to, from, bytes);
  }

  double finish() override {
    if (card.is_capturing) throw cuda::DeviceError("a capture cannot be waited for");
    count("waits");
    return card.clock;
  }

  std::string description() const override { return "the host twin"; }

 private:
  using Token = std::shared_ptr<int>;
  static constexpr int64_t kWorkspaceBytes = 1024;
  // As after torch.set_float32_matmul_precision("high"), which must not reach us.
  static constexpr cuda::host::BlasHandle kTorchsHandle{.math_mode = 3, .stream = &card};

  // Exactly the size asked for, and full of NaNs.
  std::shared_ptr<void> fresh(int64_t bytes) const {
    void* data = nullptr;
    if ((card.fault == "no_memory" && stalled) || posix_memalign(&data, 256, bytes))
      fail("CUDA out of memory");
    return {std::memset(data, 0xff, bytes), std::free};
  }

  bool in_proof() const { return proof_.use_count() > 1; }

  void count(const std::string& what) const {
    const std::lock_guard lock(card_mutex);
    card.counts[what] += !in_proof();
  }

  void launch_entry(const void* entry, const cuda::Launch& shape, const void* params) override {
    using cuda::host::Fault;
    const std::string kind = kind_of(shape);
    const std::string fault = card.faulty_kind.empty() || card.faulty_kind == kind ? card.fault : "";
    if (fault == "refusal") throw cuda::LaunchRefused("too many blocks", shape);
    count("calls");
    count(kind);
    {
      const std::lock_guard lock(card_mutex);
      if (in_proof()) card.proved.emplace(entry, kind);
      card.counts["unproved"] += !card.is_capturing && !card.proved.contains({entry, kind});
      card.clock += card.launch_seconds[kind];
    }
    cuda::host::run(entry, shape, params, card.limits,
                    fault == "lost_message" ? Fault::lost_message
                    : fault == "wrong_sum"  ? Fault::wrong_sum
                                            : Fault::none);
  }

  std::vector<std::shared_ptr<void>> buffers_;
  const Token proof_ = std::make_shared<int>();
  cuda::host::BlasHandle handle_ = kTorchsHandle;
  std::optional<cuda::Blas::Loan> blas_;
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

  // Its proof is Python's.
  void run(const program::Program& program) {
    const int64_t unproved = card.counts["unproved"];
    CudaBackend::run(program);
    card.counts["unproved"] = unproved;
  }

  // A result that no kernel writes is then a NaN.
  void prepare(const Tensor& fresh) {
    if (fresh.numel()) std::memset(fresh.data_ptr(), 0xff, fresh.numel() * fresh.element_size());
  }
};

// Nothing has been proved or timed on it.
void insert_card(int architecture, int multiprocessors, int shared_bytes, int64_t chunk_bytes,
                 int64_t mailbox_bytes) {
  card = {card.number + 1,
          {architecture, multiprocessors, shared_bytes, true, {}, chunk_bytes, mailbox_bytes}};
  for (int size = 1; size <= cuda::kMaxClusterSize && architecture >= 90; ++size) {
    card.limits.clusters[size] = multiprocessors / size;
  }
}

void plant(const std::string& fault, const std::string& kind) {
  static const std::set<std::string> known{"",        "lost_message", "wrong_sum", "wrong_product",
                                           "refusal", "no_memory"};
  if (!known.contains(fault)) fail("unknown fault ", fault);
  card.fault = fault;
  card.faulty_kind = kind;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fused_rnn, CPU, library) {
  library.impl("forward", TORCH_BOX(&forward<HostBackend>));
  library.impl("backward", TORCH_BOX(&backward<HostBackend>));
  library.impl("run_program", TORCH_BOX(&run_program<HostBackend>));
}

PYBIND11_MODULE(cuda_on_host, module) {
  using pybind11::arg;
  module.def("insert_card", insert_card, arg("architecture"), arg("multiprocessors"), arg("shared_bytes"),
             arg("chunk_bytes"), arg("mailbox_bytes") = cuda::Limits{}.mailbox_bytes);
  module.def("allow_tf32", [](bool allowed) { allow_tf32 = allowed; });
  module.def("plant", plant, arg("fault"), arg("kind") = "");
  module.def("set_capturing", [](bool capturing) { card.is_capturing = capturing; });
  module.def("set_launch_seconds", [](std::map<std::string, double> of) { card.launch_seconds = of; });
  module.def("count", [](const std::string& what) { return card.counts[what]; });
  define_scheduler<HostGpu>(module);
}

}  // namespace fused_rnn::binding
