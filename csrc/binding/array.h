// A tensor's description, however it reached us, and the checks on one.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <sstream>
#include <stdexcept>

#include "core/problem.h"

namespace fused_rnn::binding {

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  ((message << "fused_rnn: ") << ... << parts);
  throw std::runtime_error(message.str());
}

// The first four match DType.
enum class Element : int { float32, float64, bfloat16, float16, int64, boolean, byte, other };
constexpr const char* kElementNames[] = {"float32", "float64", "bfloat16", "float16",
                                         "int64",   "bool",    "uint8",    "another dtype"};
constexpr int64_t kElementBytes[] = {4, 8, 2, 2, 8, 1, 1, 1};

inline std::ostream& operator<<(std::ostream& out, Element element) {
  return out << kElementNames[int(element)];
}

constexpr int kMostAxes = 4;

struct Shape {
  int64_t sizes[kMostAxes] = {};
  int dim = 0;

  Shape(std::initializer_list<int64_t> given = {}) {
    for (const int64_t size : given) sizes[dim++] = size;
  }
  int64_t operator[](int axis) const { return sizes[axis]; }
  bool operator==(const Shape&) const = default;  // the unused sizes are zero
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (int axis = 0; axis < shape.dim; ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << ')';
}

constexpr int kHost = -1, kOtherDevice = -2;  // a CUDA device is its index

// Whoever makes one holds its storage. Sizes and strides are copies, as another thread may change the
// tensor's.
struct Array {
  bool present = false;
  bool in_storage = true;  // false for a view into memory that has been freed or shrunk
  bool is_packed = false;  // a weight whose data is a cpu::PackedMatrix
  bool is_by_row = false;  // a weight's gradients, one for each row
  Element element = Element::other;
  int device = kHost;
  void* data = nullptr;
  Shape shape;
  int64_t strides[kMostAxes] = {};

  // Contiguous, and as yet without data.
  static Array dense(const Shape& shape, Element element, int device) {
    Array array{.present = true, .element = element, .device = device, .shape = shape};
    int64_t count = 1;
    for (int axis = shape.dim - 1; axis >= 0; --axis) {
      array.strides[axis] = count;
      if (__builtin_mul_overflow(count, std::max<int64_t>(shape[axis], 1), &count))
        fail("can't allocate memory for a tensor of shape ", shape);
    }
    return array;
  }

  void set_axes(int64_t dim, const int64_t* sizes, const int64_t* steps) {
    if (dim > kMostAxes) fail("a tensor of ", dim, " dimensions fits none of the arguments");
    for (; shape.dim < dim; ++shape.dim)
      shape.sizes[shape.dim] = sizes[shape.dim], strides[shape.dim] = steps[shape.dim];
  }
  void check_storage(uintptr_t address, int64_t bytes, int64_t itemsize) {
    const __int128 begin = __int128(reinterpret_cast<uintptr_t>(data)) - address;
    __int128 extent = 1;
    for (int axis = 0; axis < dim(); ++axis) extent += __int128(shape[axis] - 1) * strides[axis];
    in_storage = (address && begin >= 0 && begin + extent * itemsize <= bytes) || empty();
  }

  explicit operator bool() const { return present; }
  int dim() const { return shape.dim; }
  bool is_real() const { return element < Element::int64; }
  DType dtype() const { return DType(element); }
  int64_t element_bytes() const { return kElementBytes[int(element)]; }
  bool empty() const { return std::count(shape.sizes, shape.sizes + dim(), 0) > 0; }
  // Of a dense array.
  int64_t bytes() const {
    int64_t count = element_bytes();
    for (int axis = 0; axis < dim(); ++axis) count *= shape[axis];
    return count;
  }

  bool contiguous() const {
    int64_t expected = 1;
    for (int axis = dim() - 1; axis >= 0; expected *= shape[axis--]) {
      if (shape[axis] > 1 && strides[axis] != expected) return empty();
    }
    return true;
  }

  // Of a matrix: whether its columns are runs of adjacent elements, and its rows are not.
  bool transposed() const {
    return dim() == 2 && strides[0] == 1 && strides[1] != 1 && shape[0] > 1 && shape[1] > 1;
  }
  // Whether the CPU's kernels can read it as a weight.
  bool lies_in_runs() const { return contiguous() || transposed() || (dim() == 2 && strides[1] == 1); }

  // The last two axes as rows and units.
  View rows() const {
    if (!present) return {};
    return {data, dtype(), 0, dim() > 1 ? strides[dim() - 2] : 0, strides[dim() - 1]};
  }
  // The input, the output, or something shaped like either.
  View over_time() const {
    View view = rows();
    if (dim() == 3) view.step_stride = strides[0];
    return view;
  }
};

// Both directions of a layer share their buffers, so their matrices must lie alike.
inline bool lie_alike(std::span<const Array> weights) {
  const auto is_upright = [](const Array& w) {
    return w.dim() == 2 && w.shape[0] > 1 && w.shape[1] > 1 && !w.transposed();
  };
  return std::ranges::none_of(weights, &Array::transposed) || std::ranges::none_of(weights, is_upright);
}

// `name` is anything printable.
template <class Name>
void expect(const Array& array, const Name& name, const Shape& shape, Element element, int device) {
  if (!array) return;
  if (array.device != device) {
    fail(name, device == kHost ? " must be on the CPU" : " must be on the same device as the input");
  }
  if (array.element != element) fail(name, " must have dtype ", element, ", but has ", array.element);
  if (array.shape != shape) fail(name, " must have shape ", shape, ", but has ", array.shape);
  if (!array.in_storage) fail(name, " does not lie inside its storage, which has been freed or shrunk");
}

}  // namespace fused_rnn::binding
