// What a cuBLAS handle points at in the twin.
#pragma once

#include <stddef.h>

namespace fused_rnn::cuda::host {

struct BlasHandle {
  int math_mode = 0;
  void* stream = nullptr;
  void* workspace = nullptr;  // null for the default one
  size_t workspace_bytes = 0;

  bool operator==(const BlasHandle&) const = default;
};

}  // namespace fused_rnn::cuda::host
