// What the schedules ask of a GPU. Everything is queued in order on one stream.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "core/problem.h"

namespace fused_rnn::cuda {

constexpr int kMaxClusterSize = 16;

struct Limits {
  // What the loaded code was compiled for, as in sm_90. It can be older than the card.
  int architecture = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;  // for one block
  bool cooperative = false;
  int clusters[kMaxClusterSize + 1] = {};  // how many of each size run at once, at one block per SM
  int64_t chunk_bytes = 64 << 20;          // the gates of one chunk of time aim at this size
  int64_t mailbox_bytes = 16 << 20;        // for one launch of the grid, so that they stay in L2
};

template <class Params>
struct Kernel {
  const void* entry = nullptr;
};

struct Launch {
  int64_t blocks_x = 1, blocks_y = 1;
  int threads = 0, shared_bytes = 0;
  int blocks_z = 1;
  int cluster_size = 0;      // along x; 0 for no clusters
  bool cooperative = false;  // blocks wait for each other
  bool early_start = false;  // may begin while the kernel before it runs: see wait_for_previous_launch
};

// Row-major, with strides in elements.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 0;
  int64_t batch_stride = 0;
  bool is_transposed = false;

  Matrix shifted(int64_t elements) const {
    Matrix moved = *this;
    moved.data = static_cast<char*>(data) + elements * size_of(dtype);
    return moved;
  }
  Matrix from_row(int64_t row) const { return shifted(row * stride); }
  Matrix batch(int64_t index) const { return shifted(index * batch_stride); }
  Matrix transposed() const { return {data, dtype, stride, batch_stride, !is_transposed}; }
  View view() const { return {.data = data, .dtype = dtype, .row_stride = stride}; }
};

// c (m, n) = or += a (m, k) times b (k, n), summed in reals. a and b share a dtype; c has it or is real.
struct Gemm {
  Matrix a, b, c;
  int64_t m, n, k;
  int batches = 1;
  bool accumulate = false;
  bool allow_tf32 = false;
};

// What the CUDA runtime reports. Running out of memory is not among these.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A cluster or a cooperative grid that the device would not start, as when it is shared. It remains usable.
struct LaunchRefused : DeviceError {
  LaunchRefused(const std::string& message, const Launch& shape)
      : DeviceError(message), is_cluster(shape.cluster_size > 0) {}
  bool is_cluster;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual const Limits& limits() const = 0;
  // Uninitialised and aligned to 256 bytes. It stays valid for the work queued before `release`.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release() = 0;
  virtual void fill(void* data, uint8_t byte, int64_t bytes) = 0;
  virtual void multiply(const Gemm& gemm) = 0;

  // For proofs and timings. `transfer` and `finish` wait for the stream, which a capture does not allow.
  virtual bool is_capturing() = 0;                        // a CUDA graph
  virtual std::shared_ptr<void> hold(int64_t bytes) = 0;  // like `allocate`, but it outlasts `release`
  virtual void transfer(void* to, const void* from, int64_t bytes) = 0;  // to or from the host
  virtual double finish() = 0;                                           // returns the time in seconds
  virtual std::string description() const = 0;                           // for a bug report

  template <class Params>
  void launch(Kernel<Params> kernel, const Launch& shape, const Params& params) {
    static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");
    launch_entry(kernel.entry, shape, &params);
  }

  // Device memory that a kernel sets to 1 when it has waited in vain. Without it, that is an assertion.
  int* stalled = nullptr;

 private:
  virtual void launch_entry(const void* entry, const Launch& shape, const void* params) = 0;
};

}  // namespace fused_rnn::cuda
