"""torch's own recurrent ops as Calls, for `enable`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from .. import _torch
from .._export.standard import TORCH_CELLS, why_no_kernels
from .._native import DTYPES
from .._ops import schema
from .._ops.call import Call
from .._ops.frontend import without_none
from .._ops.noise import Noise, run_noisy
from .._ops.schema import BATCH_FIRST, BIAS, BIDIRECTIONAL, PROJECTION, SINGLE_STEP
from .router import has_plain_operands, run

# A Call, and the dropout between its layers. No Call where the weights do not make up the stack.
_Reading = tuple[Call | None, float]
# The dispatch key at which torch.func has yet to unwrap anything, so a call is as it is from our own modules.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def _state(hx: Any) -> tuple[Tensor, ...]:
    return tuple(hx) if type(hx) is list else (hx,)


def _read_step(cell: int, input: Tensor, hx: Any, *weights: Any) -> _Reading:
    flags = SINGLE_STEP | BIAS
    given: Sequence[Tensor] = weights
    if len(weights) < 4 or weights[2] is None or weights[3] is None:  # the dispatcher drops a last None
        given, flags = without_none((*weights, None, None)[:4], flags)
    return Call(input, given, cell, flags, _state(hx)), 0


def _read_padded(
    cell: int,
    input: Tensor,
    hx: Any,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both: bool,
    batch_first: bool,
    batch_sizes: Tensor | None = None,
) -> _Reading:
    flags = (BIAS if bias else 0) | (BIDIRECTIONAL if both else 0) | (BATCH_FIRST if batch_first else 0)
    count = layers * (2 if both else 1)
    surplus = len(weights) - count * (4 if bias else 2)
    if surplus:
        if surplus != count or not schema.CELLS[cell].options & PROJECTION:
            return None, 0
        flags |= PROJECTION
    return Call(input, weights, cell, flags, _state(hx), batch_sizes), dropout if train else 0


def _read_packed(cell: int, data: Tensor, batch_sizes: Tensor, *rest: Any) -> _Reading:
    return _read_padded(cell, data, *rest, False, batch_sizes)  # type: ignore[call-arg]


OPS: dict[Any, Callable[..., _Reading]] = {
    getattr(getattr(torch.ops.aten, name + suffix), overload): partial(read, schema.CELL_NUMBERS[name])
    for name in TORCH_CELLS
    for suffix, overload, read in (
        ("", "input", _read_padded),
        ("", "data", _read_packed),
        ("_cell", "default", _read_step),
    )
}


def kernel_for(op: Any, key: str) -> Callable[..., Any]:
    """What the dispatcher calls in place of the op's present kernel for `key`."""
    read, original = OPS[op], _torch.present_kernel(op, key)
    in_dispatcher = key != BEFORE_TRANSFORMS

    @_torch.compiled_only_inline
    def kernel(keys: Any, *arguments: Any) -> Any:
        call, dropout = read(*arguments)
        if call is None or not _is_ours(call):
            return original(keys, *arguments)
        if dropout:
            results = run_noisy(partial(run, in_dispatcher=in_dispatcher), call, Noise(True, dropout, 0, 0))
        else:
            results = run(call, in_dispatcher)
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def _is_ours(call: Call) -> bool:
    """Not without kernels, nor while a graph is captured. There the router would call torch's op again.

    A graph also outlives the switch, and torch.compile's cache would serve it to programs without our op.
    """
    input = call.input
    if input.dtype not in DTYPES or (not input.is_cpu and why_no_kernels(input.device)):
        return False
    if not has_plain_operands(call) and any(map(_handles_ops_itself, call.operands())):
        return False
    return not (is_compiling() or is_tracing() or _torch.is_making_graph())


def _handles_ops_itself(operand: Tensor | None) -> bool:
    """Such as a fake tensor or a DTensor, which know torch's ops."""
    return operand is not None and type(operand).__torch_dispatch__ is not Tensor.__torch_dispatch__
