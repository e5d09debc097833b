#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"
#include "cuda/tiling.h"

namespace fused_rnn::cuda::runtime {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10, kPortableClusterSize = 8;

// Stands for all the kernels, which are compiled for the same architectures.
__global__ void probe() {}

// Empty unless the status says that this build cannot run here at all.
std::string mismatch(cudaError_t status) {
  const bool is_driver = status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
                         status == cudaErrorCallRequiresNewerDriver;
  const bool is_card = status == cudaErrorNoKernelImageForDevice ||
                       status == cudaErrorInvalidDeviceFunction || status == cudaErrorInvalidKernelImage ||
                       status == cudaErrorInvalidPtx || status == cudaErrorJitCompilerNotFound;
  if (!is_driver && !is_card) return "";
  cudaGetLastError();
  return std::string("the CUDA kernels (") + build_description() +
         (is_driver ? ") need a newer driver: " : ") have no code for this card: ") +
         cudaGetErrorString(status);
}

std::string message_of(cudaError_t status, const char* doing) {
  cudaGetLastError();
  const std::string reason = mismatch(status);
  return std::string("fused_rnn: CUDA error while ") + doing + ": " +
         (reason.empty() ? cudaGetErrorString(status) : reason + ". Reinstall fused_rnn on this machine");
}

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw DeviceError(message_of(status, doing));
}

// While another thread captures a graph in the default mode, a wait here would be an error and spoil it.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's limits");
  return value;
}

// The limits only ever rise to the device's own, so threads cannot undo each other's settings.
void lift_limits(const void* entry, const Limits& limits) {
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes),
        "raising a kernel's shared memory");
}

cudaError_t allow_large_clusters(const void* entry) {
  return cudaFuncSetAttribute(entry, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

cudaLaunchAttribute cluster_attribute(int size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim.x = size;
  attribute.val.clusterDim.y = attribute.val.clusterDim.z = 1;
  return attribute;
}

// A size that the device refuses counts as none. Asking for all the shared memory leaves one block per SM.
void count_clusters(Limits& limits) {
  const void* entry = reinterpret_cast<const void*>(probe);
  lift_limits(entry, limits);
  const int largest = allow_large_clusters(entry) == cudaSuccess ? kMaxClusterSize : kPortableClusterSize;
  for (int size = 1; size <= largest; ++size) {
    cudaLaunchAttribute cluster = cluster_attribute(size);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(size * limits.multiprocessors);
    config.blockDim = dim3(kTileThreads);
    config.dynamicSmemBytes = limits.shared_bytes;
    config.attrs = &cluster;
    config.numAttrs = 1;
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, entry, &config) == cudaSuccess) limits.clusters[size] = count;
  }
  cudaGetLastError();
}

// A graph can hold an early start only from CUDA 12.3 on. An ordinary launch is always correct.
bool driver_takes_early_starts() {
  static const bool takes = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version >= 12030;
  }();
  return takes;
}

Limits read_limits(int device) {
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(probe)), "loading the kernels");
  Limits limits;
  // Not binaryVersion: older PTX that the driver compiles for a new card still lacks the new instructions.
  limits.architecture = compiled.ptxVersion;
  limits.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
  limits.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  limits.cooperative = attribute(cudaDevAttrCooperativeLaunch, device);
  if (limits.architecture >= 90 && attribute(cudaDevAttrClusterLaunch, device)) count_clusters(limits);
  return limits;
}

}  // namespace

void select_device(int device) { check(cudaSetDevice(device), "selecting the device"); }

std::string driver_mismatch() {
  int count = 0;
  return mismatch(cudaGetDeviceCount(&count));
}

std::string device_mismatch(int device) {
  cudaFuncAttributes compiled{};
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(probe));
  const std::string reason = mismatch(status);
  if (reason.empty()) check(status, "loading the kernels");
  return reason;
}

const Limits& limits_of(int device) {
  static std::mutex mutex;
  static std::map<int, Limits> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known.emplace(device, read_limits(device)).first->second;
}

void launch(int device, void* stream, const void* entry, const Launch& shape, const void* params) {
  if (shape.blocks_x > INT32_MAX)
    throw std::runtime_error("fused_rnn: the batch is too large for one CUDA launch");
  if (shape.shared_bytes > kDefaultSharedBytes) {
    thread_local std::set<std::pair<int, const void*>> lifted;
    if (!lifted.contains({device, entry})) lift_limits(entry, limits_of(device));
    lifted.insert({device, entry});
  }
  if (shape.cluster_size > kPortableClusterSize)
    check(allow_large_clusters(entry), "allowing large clusters");

  cudaLaunchAttribute special{};  // the three kinds exclude each other
  if (shape.cluster_size) {
    special = cluster_attribute(shape.cluster_size);
  } else if (shape.cooperative) {
    special.id = cudaLaunchAttributeCooperative;
    special.val.cooperative = 1;
  } else if (shape.early_start && driver_takes_early_starts()) {
    special.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    special.val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(shape.blocks_x), unsigned(shape.blocks_y), shape.blocks_z);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &special;
  config.numAttrs = special.id != cudaLaunchAttributeIgnore;
  void* arguments[] = {const_cast<void*>(params)};
  const cudaError_t status = cudaLaunchKernelExC(&config, entry, arguments);
  const bool too_much = status == cudaErrorCooperativeLaunchTooLarge ||
                        status == cudaErrorInvalidClusterSize || status == cudaErrorLaunchOutOfResources ||
                        status == cudaErrorNotSupported;
  if (too_much && (shape.cluster_size || shape.cooperative))
    throw LaunchRefused(message_of(status, "launching a kernel"), shape);
  check(status, "launching a kernel");
}

void fill(void* stream, void* data, uint8_t byte, int64_t bytes) {
  check(cudaMemsetAsync(data, byte, bytes, static_cast<cudaStream_t>(stream)), "filling a buffer");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "asking about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void finish(void* stream) {
  const BesideCaptures relaxed;
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream");
}

void transfer(void* stream, void* to, const void* from, int64_t bytes) {
  const BesideCaptures relaxed;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "copying a proof's data");
  finish(stream);
}

std::string device_description(int device) {
  cudaDeviceProp card{};  // stays empty if a fault has ended the context
  int driver = 0;
  cudaGetDeviceProperties(&card, device);
  cudaDriverGetVersion(&driver);
  return "cuda:" + std::to_string(device) + " (" + card.name + ", sm_" +
         std::to_string(10 * card.major + card.minor) + ", driver for CUDA " + version_text(driver) +
         "; built for " + build_description() + ")";
}

const char* build_description() {
  static const std::string description = [] {
    std::string text = "CUDA " + version_text(CUDART_VERSION) + ",";
    for (int architecture : {__CUDA_ARCH_LIST__}) text += " sm_" + std::to_string(architecture / 10);
    return text;
  }();
  return description.c_str();
}

}  // namespace fused_rnn::cuda::runtime
