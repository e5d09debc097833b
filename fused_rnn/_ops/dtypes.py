"""Autocast, narrow products, and states whose dtype is not the input's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .call import Call
from .checks import autocast_dtype, check_call, check_storage
from .schema import ALLOW_TF32, CPU_BFLOAT16, CPU_TF32, SINGLE_STEP

CPU_PRECISIONS = {"tf32": CPU_TF32, "bf16": CPU_BFLOAT16}


@_torch.constant_when_compiled
def allows_tf32() -> bool:
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]


def with_precision(call: Call) -> Call:
    """Adds what PyTorch's fp32_precision switch for the input's device allows."""
    if call.input.is_cpu:
        flag = CPU_PRECISIONS.get(_torch.cpu_rnn_precision(), 0)
    else:
        flag = ALLOW_TF32 if call.input.is_cuda and allows_tf32() else 0
    input, weights, cell, flags, *rest = call
    return Call(input, weights, cell, flags | flag, *rest) if flag else call  # type: ignore[arg-type]


def autocast(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Casts as autocast does: float64 and what is not floating stay."""
    if dtype is None:
        return tensors
    kept = (dtype, torch.float64)
    return [
        t if t.dtype in kept or not t.is_floating_point() else check_storage(t).to(dtype) for t in tensors
    ]


def under_autocast(call: Call) -> Call:
    dtype = autocast_dtype(call.input)
    if dtype is None:
        return call
    input, *weights = autocast([call.input, *call.weights], dtype)
    return call._replace(input=input, weights=weights)


def without_autocast(device: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """For where it is on. A tenth of torch.autocast's cost."""
    torch.set_autocast_enabled(device, False)
    try:
        return function(*arguments)
    finally:
        torch.set_autocast_enabled(device, True)


def reconcile_state(call: Call) -> Call:
    """Outside autocast, torch.nn refuses a state of another dtype. Only its cells promote, to that of c."""
    dtype = call.input.dtype
    if autocast_dtype(call.input) is not None or all(part.dtype == dtype for part in call.state):
        return call
    check_call(call)
    odd = next(part for part in call.state if part.dtype != dtype)
    if not call.flags & SINGLE_STEP or call.state[0].dtype != dtype:
        raise RuntimeError(
            f"Input and hidden tensors must have the same dtype, found input tensor with "
            f"{dtype} and hidden tensor with {odd.dtype}"
        )
    promoted = torch.promote_types(dtype, odd.dtype)
    return call.with_operands([operand.to(promoted) for operand in call.operands()])
