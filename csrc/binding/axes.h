// Between the caller's axes and the kernels', which are time-major and have a batch axis before the last.
// Doing this with views in Python would double the time of a short call.
#pragma once

#include "binding/array.h"

namespace fused_rnn::binding {

struct Axes {
  bool unbatched = false;    // no tensor has a batch axis
  bool batch_first = false;  // the input, the output and their gradients are (B, T, size)

  void to_kernels(Array& array, bool is_sequence) const {
    const int last = array.dim() - 1;
    if (batch_first && is_sequence && last == 2) swap(array, 0, 1);
    if (!unbatched || last < 0 || last + 1 == kMostAxes) return;
    array.shape.sizes[array.shape.dim++] = 1;
    swap(array, last, last + 1);
  }

  Array for_caller(Array array, bool is_sequence) const {
    const int last = array.dim() - 1;
    if (batch_first && is_sequence) swap(array, 0, 1);
    if (!unbatched) return array;
    swap(array, last - 1, last);
    array.shape.sizes[--array.shape.dim] = 0;
    return array;
  }

 private:
  static void swap(Array& array, int a, int b) {
    std::swap(array.shape.sizes[a], array.shape.sizes[b]);
    std::swap(array.strides[a], array.strides[b]);
  }
};

}  // namespace fused_rnn::binding
