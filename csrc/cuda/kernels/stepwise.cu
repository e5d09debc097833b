#include "cuda/kernels/instances.h"
#include "cuda/kernels/stepwise_backward.h"
#include "cuda/kernels/stepwise_forward.h"

namespace fused_rnn::cuda {

ForwardKernels stepwise_forward_kernels(const Spec& spec) {
  return visit_kernel_types(spec, []<class Cell, class T>(Cell, T) {
    ForwardKernels kernels{.cell = kernel_of(cell_forward<Cell, T>),
                           .projection = kernel_of(projection_forward<T>)};
    if constexpr (Cell::traits.link == Link::product) {
      kernels.link = kernel_of(link_forward<Cell, T>);
    }
    return kernels;
  });
}

BackwardKernels stepwise_backward_kernels(const Spec& spec) {
  return visit_kernel_types(spec, []<class Cell, class T>(Cell, T) {
    BackwardKernels kernels{.projection = kernel_of(projection_backward<T>),
                            .cell = kernel_of(cell_backward<Cell, T>),
                            .initial_state = kernel_of(initial_state_backward<T>)};
    if constexpr (Cell::traits.link == Link::product) {
      kernels.link = kernel_of(link_backward<Cell, T>);
    }
    return kernels;
  });
}

}  // namespace fused_rnn::cuda
