// From a Spec to the template arguments of its kernels.
#pragma once

#include "cuda/kernels.h"
#include "cuda/kernels/numbers.h"
#include "cuda/primitives/thread.h"

namespace fused_rnn::cuda {

// Of a thread in a utility_launch.
FUSED_DEVICE int64_t index_in_grid() { return int64_t(block_x()) * kUtilityThreads + thread_index(); }

template <class Params>
Kernel<Params> kernel_of(void (*entry)(FUSED_PARAMS_TYPE(Params))) {
  return {reinterpret_cast<const void*>(entry)};
}

// Returns visit(Cell{}, T{}).
template <class Visitor>
auto visit_kernel_types(const Spec& spec, Visitor visit) {
  return visit_cell(spec, [&](auto cell) {
    return visit_dtype(spec.dtype, [&](auto storage) { return visit(cell, storage); });
  });
}

}  // namespace fused_rnn::cuda
