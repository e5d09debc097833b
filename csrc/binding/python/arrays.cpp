#include "binding/python/arrays.h"

#include <pybind11/numpy.h>
#include <torch/csrc/stable/ops.h>

// DLPack is a stable C interface of its own, though torch's copy of the header refuses this macro.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>

#include "cpu/runtime/pages.h"

namespace fused_rnn::binding {
namespace {

// Looked up once, and never released.
struct Torch {
  py::handle tensor_type, parameter_type, is_neg, untyped_storage, storage_address, new_empty,
      new_empty_strided;
  const DLPackExchangeAPI* exchange;

  Torch() {
    const py::module_ torch = py::module_::import("torch");
    const auto keep = [](py::object object) { return object.release(); };
    tensor_type = keep(torch.attr("Tensor"));
    parameter_type = keep(torch.attr("nn").attr("Parameter"));
    is_neg = keep(tensor_type.attr("is_neg"));
    untyped_storage = keep(tensor_type.attr("untyped_storage"));
    storage_address = keep(torch.attr("UntypedStorage").attr("data_ptr"));
    new_empty = keep(tensor_type.attr("new_empty"));
    new_empty_strided = keep(tensor_type.attr("new_empty_strided"));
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

// False for a tensor without memory of its own.
bool describe(py::handle tensor, DLTensor& view) {
  if (torch_objects().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  view.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
  return true;
}

// Absent for a tensor without a storage. A view that another thread has moved since lies outside `storage`.
Array describe(py::handle tensor, py::object& storage) {
  const Torch& torch = torch_objects();
  storage = py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.untyped_storage.ptr(), tensor.ptr()));
  const auto address = py::reinterpret_steal<py::object>(
      storage ? PyObject_CallOneArg(torch.storage_address.ptr(), storage.ptr()) : nullptr);
  DLTensor view;
  if (!address) PyErr_Clear();
  if (!address || !describe(tensor, view) || view.ndim > kMostAxes) return {};
  Array array{.present = true,
              .element = element_of(view.dtype),
              .device = view.device.device_type == kDLCPU ? kHost : kOtherDevice,
              .data = view.data};
  array.set_axes(view.ndim, view.shape, view.strides);
  array.check_storage(PyLong_AsSize_t(address.ptr()), py::len(storage), view.dtype.bits / 8);
  return array;
}

// A dense tensor that owns `pages`, and hands them to `Release` when it dies.
template <void (*Release)(cpu::Pages)>
py::object tensor_over(cpu::Pages pages, const Array& like) {
  struct Owner {
    cpu::Pages pages;
    Array array;
    DLManagedTensorVersioned managed;
  };
  Owner* owner = new Owner{std::move(pages), like};
  const DLDataType type{uint8_t(like.is_real() ? kDLFloat : kDLUInt), uint8_t(8 * like.element_bytes()), 1};
  owner->managed = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                    .manager_ctx = owner,
                    .deleter =
                        [](DLManagedTensorVersioned* managed) {
                          const std::unique_ptr<Owner> dead(static_cast<Owner*>(managed->manager_ctx));
                          Release(std::move(dead->pages));
                        },
                    .dl_tensor = {owner->pages.data.get(),
                                  {kDLCPU, 0},
                                  like.dim(),
                                  type,
                                  owner->array.shape.sizes,
                                  owner->array.strides}};
  void* tensor = nullptr;
  torch_objects().exchange->managed_tensor_to_py_object_no_sync(&owner->managed, &tensor);
  return checked(static_cast<PyObject*>(tensor));
}

void discard(cpu::Pages) {}

// new_empty is quickest on a tensor of the right dtype. Each is made on first use, where no mode is at work.
py::handle sample_of(Element element) {
  using namespace py::literals;
  static py::handle samples[int(Element::other)];
  py::handle& sample = samples[int(element)];
  if (sample) return sample;
  const py::module_ torch = py::module_::import("torch");
  return sample =
             torch.attr("empty")(0, "dtype"_a = torch.attr(kElementNames[int(element)]), "device"_a = "cpu")
                 .release();
}

py::object new_empty(const Array& like) {
  const Torch& torch = torch_objects();
  const py::handle sample = sample_of(like.element);
  const int64_t *sizes = like.shape.sizes, *strides = like.strides;
  if (like.dim() == 3 && strides[0] != sizes[1] * strides[1]) {
    return torch.new_empty_strided(sample, py::make_tuple(sizes[0], sizes[1], sizes[2]),
                                   py::make_tuple(strides[0], strides[1], strides[2]));
  }
  if (like.transposed())
    return torch.new_empty_strided(sample, py::make_tuple(sizes[0], sizes[1]), py::make_tuple(1, strides[1]));
  py::object numbers[kMostAxes];
  PyObject* arguments[1 + kMostAxes] = {sample.ptr()};  // torch parses separate sizes faster than a tuple
  for (int axis = 0; axis < like.dim(); ++axis)
    arguments[1 + axis] = (numbers[axis] = py::int_(sizes[axis])).ptr();
  return checked(PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 1 + like.dim(), nullptr));
}

}  // namespace

bool is_plain(PyObject* object) {
  const Torch& torch = torch_objects();
  const py::handle type = py::type::handle_of(object);
  return type.is(torch.tensor_type) || type.is(torch.parameter_type);
}

Array read_tensor(py::handle object, py::object& storage) {
  // The memory of z.conj().imag holds the values' negatives.
  if (!is_plain(object.ptr()) ||
      checked(PyObject_CallOneArg(torch_objects().is_neg.ptr(), object.ptr())).ptr() == Py_True)
    return {};
  Array array = describe(object, storage);
  array.present &= array.in_storage && array.device == kHost;
  return array;
}

bool overruns_storage(py::handle tensor) {
  static PyObject* const dispatch = PyUnicode_InternFromString("__torch_dispatch__");
  const auto handler_of = [](py::handle type) {
    return _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type.ptr()), dispatch);
  };
  py::object storage;
  return handler_of(py::type::handle_of(tensor)) == handler_of(torch_objects().tensor_type) &&
         !describe(tensor, storage).in_storage;
}

bool TensorReader::read_weights(py::handle sequence, std::vector<Array>& weights) {
  const py::tuple items = py::reinterpret_borrow<py::object>(sequence);  // another thread may edit a list
  weights.reserve(items.size());
  for (PyObject* item : items_of(items)) {
    const Array& weight =
        weights.emplace_back(is_plain(item) ? read(item) : read_packed(item, storages_.emplace_back()));
    if (!weight || !weight.lies_in_runs()) return false;
  }
  return true;
}

void* new_tensor(const Array& like, py::object& tensor, bool is_record) {
  // Only `saved` is bytes. What users get to see comes from torch's allocator, but for gradients by row:
  // faulting their pages in can take three times as long as computing them.
  const bool recycled = is_record || like.is_by_row
                            ? like.bytes() >= 1 << 20
                            : like.element == Element::byte && like.bytes() >= 4 << 20;
  tensor = recycled ? tensor_over<cpu::recycle>(cpu::recycled_pages(like.bytes()), like) : new_empty(like);
  DLTensor view;
  if (!describe(tensor, view) || !view.data) fail("new_empty gave no plain CPU tensor");
  if (!recycled) cpu::prefer_huge_pages(view.data, like.bytes());
  return view.data;
}

void* new_fixed_tensor(const Array& like, py::object& tensor) {
  cpu::Pages pages{std::unique_ptr<char, cpu::Pages::Free>(static_cast<char*>(std::malloc(like.bytes())))};
  void* data = pages.data.get();
  if (!data) throw std::bad_alloc();
  tensor = tensor_over<discard>(std::move(pages), like);
  return data;
}

void* new_ndarray(const Array& like, py::object& ndarray) {
  const py::dtype dtype = like.element == Element::float32 ? py::dtype::of<float>() : py::dtype::of<double>();
  py::array fresh(dtype, py::array::ShapeContainer(like.shape.sizes, like.shape.sizes + like.dim()));
  ndarray = fresh;
  return fresh.mutable_data();
}

Array read_ndarray(py::handle object) {
  const Element element = py::isinstance<py::array_t<float>>(object)     ? Element::float32
                          : py::isinstance<py::array_t<double>>(object)  ? Element::float64
                          : py::isinstance<py::array_t<int64_t>>(object) ? Element::int64
                          : py::isinstance<py::array_t<bool>>(object)    ? Element::boolean
                                                                         : Element::other;
  if (element == Element::other) return {};
  const auto given = py::reinterpret_borrow<py::array>(object);
  Array array{.present = true, .element = element, .data = const_cast<void*>(given.data())};
  if (given.ndim() > 3 || reinterpret_cast<uintptr_t>(array.data) % array.element_bytes() != 0) return {};
  for (int& axis = array.shape.dim; axis < given.ndim(); ++axis) {
    if (given.strides(axis) % array.element_bytes() != 0) return {};
    array.shape.sizes[axis] = given.shape(axis),
    array.strides[axis] = given.strides(axis) / array.element_bytes();
  }
  return array;
}

int pool_size() { return torch::stable::get_num_threads(); }

}  // namespace fused_rnn::binding
