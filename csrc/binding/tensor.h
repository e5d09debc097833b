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

// Replaces `tensor` by a view of its own, which keeps the storage whatever other threads do to the original.
inline Array array_of(Tensor& tensor) {
  if (!tensor.defined()) return {};
  Array array{.present = true};
  array.set_axes(tensor.dim(), tensor.sizes().data(), tensor.strides().data());
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), array.dim(), array.shape.sizes, array.strides, 0, &view));
  tensor = Tensor(view);

  int32_t dtype;
  int64_t storage_bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(view, &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(view, &storage_bytes));
  for (int element = 0; element < int(Element::other); ++element) {
    if (torch_dtype(Element(element)) == dtype) array.element = Element(element);
  }
  array.device = tensor.is_cpu() ? kHost : tensor.is_cuda() ? tensor.get_device_index() : kOtherDevice;
  array.data = const_cast<void*>(tensor.const_data_ptr());
  const int64_t itemsize = tensor.element_size();
  array.check_storage(reinterpret_cast<uintptr_t>(array.data) - tensor.storage_offset() * itemsize,
                      storage_bytes, itemsize);
  return array;
}
inline Array array_of(OptionalTensor& tensor) { return tensor ? array_of(*tensor) : Array{}; }

// The same, but by a contiguous copy if it needs one and can be read.
inline Array contiguous_array_of(Tensor& tensor) {
  const Array array = array_of(tensor);
  return array.contiguous() || !array.in_storage ? array
                                                 : array_of(tensor = torch::stable::contiguous(tensor));
}
inline Array contiguous_array_of(OptionalTensor& tensor) {
  return tensor ? contiguous_array_of(*tensor) : Array{};
}

// Uninitialised, from torch's allocator.
inline Tensor allocate(const Array& like) {
  const bool on_host = like.device == kHost;
  const int32_t device_type = on_host ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(like.dim(), like.shape.sizes, like.strides, torch_dtype(like.element),
                               device_type, like.device, &handle) != AOTI_TORCH_SUCCESS) {
    fail(on_host ? "can't allocate memory" : "CUDA out of memory.", " Tried to allocate a tensor of shape ",
         like.shape);
  }
  return Tensor(handle);
}

}  // namespace fused_rnn::binding
