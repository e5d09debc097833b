// A tensor's description, however it reached us, and the checks on one.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <sstream>
#include <stdexcept>

#include "core/problem.h"

namespace fused_rnn::binding {

// The first four match DType.
enum class Element : int { float32, float64, bfloat16, float16, int64, boolean, byte, other };

inline std::ostream& operator<<(std::ostream& out, Element element) {
  const char* names[] = {"float32", "float64", "bfloat16", "float16",
                         "int64",   "bool",    "uint8",    "another dtype"};
  return out << names[int(element)];
}

// At most four sizes, by value.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : dim_(sizes.size()) {
    std::copy(sizes.begin(), sizes.end(), sizes_);
  }
  operator std::span<const int64_t>() const { return {sizes_, dim_}; }

 private:
  int64_t sizes_[4] = {};
  size_t dim_ = 0;
};

inline std::ostream& operator<<(std::ostream& out, std::span<const int64_t> sizes) {
  out << '(';
  for (size_t i = 0; i < sizes.size(); ++i) out << (i ? ", " : "") << sizes[i];
  return out << ')';
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  ((message << "fused_rnn: ") << ... << parts);
  throw std::runtime_error(message.str());
}

constexpr int kHost = -1, kOtherDevice = -2;  // a CUDA device is its index

// Borrows from the tensor, which must outlive it.
struct Array {
  bool present = false;
  void* data = nullptr;
  Element element = Element::other;
  int device = kHost;
  std::span<const int64_t> sizes;
  const int64_t* strides = nullptr;

  explicit operator bool() const { return present; }
  int64_t dim() const { return sizes.size(); }
  bool is_real() const { return element < Element::int64; }
  DType dtype() const { return DType(element); }
  bool empty() const { return std::find(sizes.begin(), sizes.end(), 0) != sizes.end(); }

  bool contiguous() const {
    int64_t expected = 1;
    for (int64_t axis = dim() - 1; axis >= 0; expected *= sizes[axis--]) {
      if (sizes[axis] > 1 && strides[axis] != expected) return empty();
    }
    return true;
  }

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

// `name` is anything printable.
template <class Name>
void expect(const Array& array, const Name& name, std::span<const int64_t> shape, Element element,
            int device) {
  if (!array) return;
  if (array.device != device) {
    fail(name, device == kHost ? " must be on the CPU" : " must be on the same device as the input");
  }
  if (array.element != element) fail(name, " must have dtype ", element, ", but has ", array.element);
  if (!std::ranges::equal(array.sizes, shape))
    fail(name, " must have shape ", shape, ", but has ", array.sizes);
  if (!array.data && !array.empty()) fail(name, " has no storage");
}

}  // namespace fused_rnn::binding
