// The CUDA runtime's part of a Device, behind an interface that needs no CUDA header.
#pragma once

#include "cuda/device.h"

namespace fused_rnn::cuda::runtime {

// This library has a runtime of its own, which shares each device's primary context with torch's. It must be
// told the device too. The other calls assume that this one has been made.
void select_device(int device);

// Why this build cannot run under the driver, or on the device; empty if it can. The first needs no device.
std::string driver_mismatch();
std::string device_mismatch(int device);

// Read once for each device.
const Limits& limits_of(int device);

void launch(int device, void* stream, const void* entry, const Launch& shape, const void* params);
void fill(void* stream, void* data, uint8_t byte, int64_t bytes);

bool is_capturing(void* stream);
void finish(void* stream);
void transfer(void* stream, void* to, const void* from, int64_t bytes);  // and finish

// The card, its driver and this build.
std::string device_description(int device);
// Such as "CUDA 13.0, sm_80 sm_90".
const char* build_description();

}  // namespace fused_rnn::cuda::runtime
