#include "binding/python_array.h"

#include <pybind11/numpy.h>
#include <torch/csrc/stable/ops.h>

// DLPack is a stable C interface of its own, though torch's copy of the header refuses this macro.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>

#include "cpu/pages.h"

namespace fused_rnn::binding {
namespace {

// Looked up once, and never released.
struct Torch {
  py::handle tensor_type, parameter_type, is_neg, new_empty, new_empty_strided, dtype_keyword, dtypes[4],
      byte;
  const DLPackExchangeAPI* exchange;

  Torch() {
    const py::module_ torch = py::module_::import("torch");
    const auto keep = [](py::object object) { return object.release(); };
    tensor_type = keep(torch.attr("Tensor"));
    parameter_type = keep(torch.attr("nn").attr("Parameter"));
    is_neg = keep(tensor_type.attr("is_neg"));
    new_empty = keep(tensor_type.attr("new_empty"));
    new_empty_strided = keep(tensor_type.attr("new_empty_strided"));
    dtype_keyword = keep(py::make_tuple(py::reinterpret_steal<py::str>(PyUnicode_InternFromString("dtype"))));
    const char* names[] = {"float32", "float64", "bfloat16", "float16"};
    for (int i = 0; i < 4; ++i) dtypes[i] = keep(torch.attr(names[i]));
    byte = keep(torch.attr("uint8"));
    exchange = py::capsule(tensor_type.attr("__dlpack_c_exchange_api__")).get_pointer<DLPackExchangeAPI>();
  }
};

const Torch& torch_objects() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> storage;
  return storage.call_once_and_store_result([] { return Torch(); }).get_stored();
}

Element element_of(DLDataType type) {
  if (type.code == kDLBfloat) return Element::bfloat16;
  if (type.code == kDLUInt && type.bits == 8) return Element::byte;
  if (type.code == kDLInt && type.bits == 64) return Element::int64;
  if (type.code == kDLBool) return Element::boolean;
  if (type.code != kDLFloat) return Element::other;
  return type.bits == 32 ? Element::float32 : type.bits == 64 ? Element::float64 : Element::float16;
}

Array describe(py::handle tensor) {
  DLTensor view;
  if (torch_objects().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return {};
  }
  if (view.device.device_type != kDLCPU || !view.data) return {};
  return {.present = true,
          .data = static_cast<char*>(view.data) + view.byte_offset,
          .element = element_of(view.dtype),
          .sizes = {view.shape, size_t(view.ndim)},
          .strides = view.strides};
}

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A tensor of bytes whose memory is recycled when it dies.
py::object recycled_bytes(int64_t bytes) {
  struct Owner {
    cpu::Pages pages;
    int64_t size, stride = 1;
    DLManagedTensorVersioned managed;
  };
  Owner* owner = new Owner{cpu::recycled_pages(bytes), bytes};
  owner->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = owner,
      .deleter =
          [](DLManagedTensorVersioned* managed) {
            const std::unique_ptr<Owner> dead(static_cast<Owner*>(managed->manager_ctx));
            cpu::recycle(std::move(dead->pages));
          },
      .dl_tensor = {owner->pages.data.get(), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &owner->size, &owner->stride}};
  void* tensor = nullptr;
  torch_objects().exchange->managed_tensor_to_py_object_no_sync(&owner->managed, &tensor);
  return checked(static_cast<PyObject*>(tensor));
}

// Quicker than torch.empty, and more so without a dtype.
py::object new_empty(py::handle like, std::span<const int64_t> shape, std::optional<Element> element) {
  const Torch& torch = torch_objects();
  py::object sizes[4];
  PyObject* arguments[6] = {like.ptr()};  // torch parses separate sizes faster than a tuple
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    sizes[axis] = py::int_(shape[axis]);
    arguments[1 + axis] = sizes[axis].ptr();
  }
  if (element)
    arguments[1 + shape.size()] = (element == Element::byte ? torch.byte : torch.dtypes[int(*element)]).ptr();
  return checked(PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 1 + shape.size(),
                                     element ? torch.dtype_keyword.ptr() : nullptr));
}

Array describe_new(py::handle tensor) {
  const Array array = describe(tensor);
  if (!array) fail("new_empty gave no plain CPU tensor");
  int64_t bytes = array.element == Element::byte ? 1 : size_of(array.dtype());
  for (const int64_t size : array.sizes) bytes *= size;
  cpu::prefer_huge_pages(array.data, bytes);
  return array;
}

}  // namespace

Array plain_tensor(py::handle object) {
  const Torch& torch = torch_objects();
  const py::handle type = py::type::handle_of(object);
  if (!type.is(torch.tensor_type) && !type.is(torch.parameter_type)) return {};
  // Such as z.conj().imag, whose memory holds the values' negatives.
  if (checked(PyObject_CallOneArg(torch.is_neg.ptr(), object.ptr())).ptr() == Py_True) return {};
  return describe(object);
}

py::object new_tensor(py::handle like, std::span<const int64_t> shape, Array& array,
                      std::optional<Element> element) {
  // Only `saved` is bytes. What users get to see comes from torch's allocator.
  const bool recycled = element == Element::byte && shape[0] >= 4 << 20;
  py::object tensor = recycled ? recycled_bytes(shape[0]) : new_empty(like, shape, element);
  array = recycled ? describe(tensor) : describe_new(tensor);
  return tensor;
}

py::object new_transposed_tensor(py::handle like, std::span<const int64_t> shape, Array& array) {
  const int64_t steps = shape[0], batch = shape[1], size = shape[2];
  const py::tuple sizes = py::make_tuple(batch, steps, size), strides = py::make_tuple(size, batch * size, 1);
  PyObject* const arguments[] = {like.ptr(), sizes.ptr(), strides.ptr()};
  py::object tensor =
      checked(PyObject_Vectorcall(torch_objects().new_empty_strided.ptr(), arguments, 3, nullptr));
  array = describe_new(tensor);
  return tensor;
}

Array plain_ndarray(py::handle object, int64_t (&strides)[3]) {
  const bool is_float = py::isinstance<py::array_t<float>>(object);
  if (!is_float && !py::isinstance<py::array_t<double>>(object)) return {};
  const auto array = py::reinterpret_borrow<py::array>(object);
  const int64_t size = is_float ? 4 : 8;
  if (array.ndim() > 3) return {};
  for (int axis = 0; axis < array.ndim(); ++axis) {
    if (array.strides(axis) % size != 0) return {};
    strides[axis] = array.strides(axis) / size;
  }
  static_assert(sizeof(py::ssize_t) == sizeof(int64_t));
  return {.present = true,
          .data = const_cast<void*>(array.data()),
          .element = is_float ? Element::float32 : Element::float64,
          .sizes = {reinterpret_cast<const int64_t*>(array.shape()), size_t(array.ndim())},
          .strides = strides};
}

py::object new_ndarray(std::span<const int64_t> shape, Element element, Array& array) {
  const py::dtype dtype = element == Element::float32 ? py::dtype::of<float>() : py::dtype::of<double>();
  py::array result(dtype, py::array::ShapeContainer(shape.begin(), shape.end()));
  array = {.present = true, .data = result.mutable_data(), .element = element};
  return result;
}

int pool_size() { return torch::stable::get_num_threads(); }

}  // namespace fused_rnn::binding
