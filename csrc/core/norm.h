// The lane-local halves of layer norm. The schedule supplies the means over a row.
#pragma once

#include "core/macros.h"

namespace fused_rnn {

// scale = 1 / sqrt(variance + kNormEpsilon)
template <class V, class Real>
FUSED_INLINE V normalize(V x, Real mean, Real scale) {
  return (x - mean) * scale;
}

// d_normal is the adjoint of `normal`, the result above. The means are of d_normal and d_normal * normal.
template <class V, class Real>
FUSED_INLINE V normalize_backward(V d_normal, V normal, Real mean_d, Real mean_product, Real scale) {
  return (d_normal - mean_d - normal * mean_product) * scale;
}

}  // namespace fused_rnn
