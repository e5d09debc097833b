"""For routes that are made of torch's ops: results and saved tensors that behave as the kernels' do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .checks import check_storage, holds_values


def without_views(results: Sequence[Tensor]) -> list[Tensor]:
    """The same memory, as tensors that can be `detach_()`ed. Nothing else may use what they are views of."""
    return list(_Unviewed.apply(*results) if all(map(holds_values, results)) else results)


class _Unviewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([result.detach() for result in results])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


def with_copies(call: Call) -> Call:
    """So that the caller may edit its input and state before the backward pass."""

    def copy(tensor: Any) -> Any:
        return check_storage(tensor).clone() if isinstance(tensor, Tensor) else tensor

    return call.map_state(copy)._replace(input=copy(call.input)) if torch.is_grad_enabled() else call
