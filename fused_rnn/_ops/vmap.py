"""The forward op under vmap. Where the weights are shared, the mapped axis becomes more batch rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._export.standard import why_no_kernels
from .._scan.layers import repays_fusing
from .call import Call, call_of_op
from .kernels import forward_op
from .schema import BATCH_FIRST, SAVE, SINGLE_STEP

ROW_AXES = {"input": -2, "dropout_mask": -2, "lengths": -1, "reset": -1}


def stays_fused(call: Call) -> bool:
    """Whether vmap alone is at work, and on a call that `map_forward` runs well."""
    if torch.compiler.is_compiling() or set(_torch.transforms()) != {"vmap"}:
        return False
    if why_no_kernels(call.input.device) or not _can_fold(call):
        return False
    # Stacked weights take a call each, which a single step does not repay.
    is_shared = all(torch.func.debug_unwrap(weight) is weight for weight in call.weights)
    return is_shared or repays_fusing(call)


def _can_fold(call: Call) -> bool:
    # Packed rows are ordered by length, zoneout's draws depend on a row's number, and `saved` is opaque.
    return call.batch_sizes is None and call.zoneout_seeds is None and not call.flags & SAVE


def map_forward(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Sequence[Tensor], list[int]]:
    """A rule for torch.library.register_vmap: returns the results, and where each has the mapped axis."""
    call, mapped, count = call_of_op(*arguments), call_of_op(*axes), info.batch_size
    dims = call.input.dim() - (mapped.input is not None)
    is_time_major = not call.flags & BATCH_FIRST and dims == (2 if call.flags & SINGLE_STEP else 3)
    if not (_can_fold(call) and is_time_major) or any(axis is not None for axis in mapped.weights):
        runs = [forward_op(*_select(arguments, axes, index)) for index in range(count)]
        return [torch.stack(parts) for parts in zip(*runs, strict=True)], [0] * len(runs[0])

    def fold(tensor: Any, axis: Any, row_axis: int = -2) -> Any:
        if tensor is None:
            return None
        tensor = tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return tensor.movedim(0, row_axis - 1).flatten(row_axis - 1, row_axis)

    folded = {name: fold(getattr(call, name), getattr(mapped, name), row) for name, row in ROW_AXES.items()}
    call = call._replace(state=tuple(map(fold, call.state, mapped.state)), **folded)
    rows = call.input.shape[-2] // max(count, 1)
    results = [result.unflatten(-2, (count, rows)) for result in forward_op(*call.op_arguments())]
    return results, [result.dim() - 3 for result in results]


def _select(value: Any, axis: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return [_select(item, own, index) for item, own in zip(value, axis, strict=True)]
    return value if axis is None else value.select(axis, index)
