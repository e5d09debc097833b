"""The two passes, below autograd. The dispatcher costs more than a small step, so plain CPU tensors skip it.

Under autocast to `dtype`, the input has been cast. Casting weights takes longer than a step, so the kernels
round them as they read them, where they can.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import _C
from .._torch import call_below_autograd, is_watched
from .call import Call
from .checks import autocast_dtype
from .dtypes import autocast, without_autocast

forward_op = torch.ops.fused_rnn.forward.default
backward_op = torch.ops.fused_rnn.backward.default


def forward(call: Call, dtype: torch.dtype | None, more_flags: int) -> list[Tensor]:
    if not is_watched(call.input) and (results := _C.forward(call, dtype is not None, more_flags)):
        return results
    if dtype is not None:
        return forward(call._replace(weights=autocast(call.weights, dtype)), None, more_flags)
    call = call._replace(flags=call.flags | more_flags) if more_flags else call
    arguments = list(call.op_arguments()[: None if call.zoneout else -1])
    while arguments[-1] is None:
        arguments.pop()  # each default costs the op time
    if autocast_dtype(call.input) is None:
        return _call_op(forward_op, *arguments)
    return without_autocast(call.input.device.type, _call_op, forward_op, *arguments)


def backward(
    call: Call, dtype: torch.dtype | None, saved: Tensor, incoming: tuple[Any, ...], needs: Sequence[bool]
) -> list[Tensor]:
    if not is_watched(call.input) and (
        gradients := _C.backward(call, dtype is not None, saved, incoming, needs)
    ):
        return gradients
    if dtype is not None:
        return backward(call._replace(weights=autocast(call.weights, dtype)), None, saved, incoming, needs)
    return _call_op(backward_op, *call.op_arguments(), saved, *incoming, list(map(int, needs)))


def _call_op(op: Any, *arguments: Any) -> list[Tensor]:
    """The stable ABI loses an exception's type, and users catch this one to shrink their batch."""
    try:
        return call_below_autograd(op, *arguments)
    except RuntimeError as error:
        if str(error).startswith("fused_rnn: CUDA out of memory"):
            raise torch.OutOfMemoryError(str(error)) from None
        raise
