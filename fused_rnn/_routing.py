"""Chooses how a stack of layers runs. No single way is right in all of PyTorch's modes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _checks, _modes, _native, _onnx, _schema, _torchscript, _vmap, reference
from ._autograd import forward_op, needs_gradient, run_cast_kernels, run_kernels, run_with_gradients
from ._modes import any_autocast, is_eager
from ._schema import Call

_is_grad_enabled = torch.is_grad_enabled

# A module's whole call in one native function, where `is_bare_inference`. None if it must go the long way.
infer = _native._C.infer


@_modes.compiled_only_inline
def is_bare_inference() -> bool:
    """Nothing differentiates, casts, transforms, records or watches the call."""
    return not _is_grad_enabled() and is_eager() and not any_autocast() and not _autograd.is_watched()


@_modes.compiled_only_inline
def run_stack(
    input: Tensor,
    weights: Sequence[Tensor],
    cell: int,
    flags: int,
    h0: Tensor | None,
    c0: Tensor | None,
    *sequence: Any,
) -> Sequence[Tensor]:
    """The engine of the modules and of `functional`. Its eager path sets the cost of a short call."""
    if input.is_cuda and _modes.allows_tf32():
        flags |= _schema.ALLOW_TF32
    if not is_eager():
        return _run_recorded(Call(input, weights, cell, flags, h0, c0, *sequence))
    dtype = _modes.autocast_dtype(input) if any_autocast() else None
    if dtype is not None:
        (input,) = _modes.autocast([input], dtype)
    elif h0 is not None and (h0.dtype is not input.dtype or (c0 is not None and c0.dtype is not h0.dtype)):
        _checks.settle_dtypes(Call(input, weights, cell, flags, h0, c0, *sequence))
    try:
        if _is_grad_enabled() and needs_gradient(input, weights, h0, c0):
            return run_with_gradients(input, weights, cell, flags, h0, c0, sequence, dtype)
        if dtype is not None:
            return run_cast_kernels(dtype, input, weights, cell, flags, h0, c0, *sequence)
        return run_kernels(input, weights, cell, flags, h0, c0, *sequence)
    except (RuntimeError, TypeError):
        call = _checks.settle_dtypes(Call(input, weights, cell, flags, h0, c0, *sequence))
        _checks.check_call(call)
        if weights[0].numel() == 0:  # torch.nn's cells may have no inputs or no units
            return reference._stack(call)
        raise


def _run_recorded(call: Call) -> Sequence[Tensor]:
    if _vmap.stays_fused(call):
        call = _checks.settle_dtypes(call)
        _checks.check_call(call)  # in the shapes that the user sees
        return forward_op(*call)
    if _modes.is_transformed():
        return reference._run_stack(*call)
    if not _modes.is_compiling():
        return _torchscript.trace_stack(_checks.settle_dtypes(call))
    if _modes.is_onnx_export():
        return _onnx.run_stack(_checks.settle_dtypes(call))
    return forward_op(*_checks.settle_dtypes(call))
