#include "cuda/kernels/instances.h"
#include "cuda/kernels/stepwise_backward.h"
#include "cuda/kernels/stepwise_forward.h"

namespace fused_rnn::cuda {

namespace {

// Returns visit(Cell{}, T{}, std::bool_constant<Norm>{}), making no instance that a Spec cannot ask for.
template <class Visitor>
auto visit_row_types(const Spec& spec, Visitor visit) {
  return visit_kernel_types(spec, [&]<class Cell, class T>(Cell cell, T storage) {
    if (spec.layer_norm) return visit(cell, storage, std::bool_constant<Cell::traits.takes_norm>{});
    return visit(cell, storage, std::bool_constant<Cell::traits.link == Link::normalize>{});
  });
}

}  // namespace

ForwardKernels stepwise_forward_kernels(const Spec& spec) {
  return visit_row_types(spec, []<class Cell, class T, class Norm>(Cell, T, Norm) {
    ForwardKernels kernels{.cell = kernel_of(cell_forward<Cell, T, Norm::value>),
                           .projection = kernel_of(projection_forward<T>)};
    if constexpr (Cell::traits.link == Link::product) kernels.link = kernel_of(link_forward<Cell, T>);
    return kernels;
  });
}

BackwardKernels stepwise_backward_kernels(const Spec& spec) {
  return visit_row_types(spec, []<class Cell, class T, class Norm>(Cell, T, Norm) {
    BackwardKernels kernels{.projection = kernel_of(projection_backward<T>),
                            .cell = kernel_of(cell_backward<Cell, T, Norm::value>),
                            .initial_state = kernel_of(initial_state_backward<T>)};
    if constexpr (Cell::traits.link == Link::product) kernels.link = kernel_of(link_backward<Cell, T>);
    return kernels;
  });
}

}  // namespace fused_rnn::cuda
