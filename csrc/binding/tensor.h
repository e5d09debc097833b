// torch's tensors, through its stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "binding/array.h"

namespace fused_rnn::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline int32_t torch_dtype(Element element) {
  static const int32_t dtypes[] = {aoti_torch_dtype_float32(),  aoti_torch_dtype_float64(),
                                   aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16(),
                                   aoti_torch_dtype_int64(),    aoti_torch_dtype_bool(),
                                   aoti_torch_dtype_uint8()};
  return dtypes[int(element)];
}

inline Array array_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  int32_t dtype;
  aoti_torch_get_dtype(tensor.get(), &dtype);
  int element = 0;
  while (Element(element) != Element::other && torch_dtype(Element(element)) != dtype) ++element;
  const auto sizes = tensor.sizes();
  return {.present = true,
          .data = const_cast<void*>(tensor.const_data_ptr()),
          .element = Element(element),
          .device = tensor.is_cpu()    ? kHost
                    : tensor.is_cuda() ? tensor.get_device_index()
                                       : kOtherDevice,
          .sizes = {sizes.data(), sizes.size()},
          .strides = tensor.strides().data()};
}
inline Array array_of(const OptionalTensor& tensor) { return tensor ? array_of(*tensor) : Array{}; }

// Replaces the tensor with a contiguous copy if it needs one.
inline Array contiguous_array_of(Tensor& tensor) {
  const Array array = array_of(tensor);
  return array.contiguous() ? array : array_of(tensor = torch::stable::contiguous(tensor));
}
inline Array contiguous_array_of(OptionalTensor& tensor) {
  return tensor ? contiguous_array_of(*tensor) : Array{};
}

// Contiguous and uninitialised, from torch's allocator.
inline Tensor allocate(std::span<const int64_t> shape, Element element, int device) {
  int64_t strides[4], count = 1;
  bool overflows = false;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = count;
    overflows |= __builtin_mul_overflow(count, std::max<int64_t>(shape[axis], 1), &count);
  }
  const int32_t device_type = device == kHost ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle;
  if (overflows || aoti_torch_empty_strided(shape.size(), shape.data(), strides, torch_dtype(element),
                                            device_type, device, &handle) != AOTI_TORCH_SUCCESS) {
    fail(device == kHost ? "can't allocate memory" : "CUDA out of memory.",
         " Tried to allocate a tensor of shape ", shape);
  }
  return Tensor(handle);
}

}  // namespace fused_rnn::binding
