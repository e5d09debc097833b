"""The forward op under vmap. Where the weights are shared, the mapped axis becomes more batch rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._export.standard import why_no_kernels
from .._ops import axes
from .._ops.call import Call, call_of_op
from .._ops.kernels import forward_op
from .._ops.schema import BATCH_FIRST, SAVE, SINGLE_STEP
from .._scan.layers import repays_fusing

ROW_AXES = {"input": -2, "dropout_mask": -2, "lengths": -1, "reset": -1}


def stays_fused(call: Call) -> bool:
    """Whether `map_forward` runs the call well, where vmap alone is at work."""
    if why_no_kernels(call.input.device) or not _can_fold(call):
        return False
    # Stacked weights take a call each, which a single step does not repay.
    is_shared = all(torch.func.debug_unwrap(weight) is weight for weight in call.weights)
    return is_shared or repays_fusing(call)


def is_mapped(tensor: Tensor | None) -> bool:
    return tensor is not None and torch.func.debug_unwrap(tensor).dim() > tensor.dim()


def has_a_row_to_a_sample(call: Call) -> bool:
    """Whether, under one vmap, the kernels' gradients by row are those of its samples."""
    if not (call.input.is_cpu and _can_fold(call)) or any(map(is_mapped, call.weights)):
        return False
    return is_mapped(call.input) and axes.steps_and_batch(call)[1] == 1


def _can_fold(call: Call) -> bool:
    # Packed rows are ordered by length, zoneout's draws depend on a row's number, and `saved` is opaque.
    return call.batch_sizes is None and call.zoneout_seeds is None and not call.flags & SAVE


def map_forward(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Sequence[Tensor], list[int]]:
    """A rule for torch.library.register_vmap: returns the results, and where each has the mapped axis."""
    call, mapped, count = call_of_op(*arguments), call_of_op(*in_dims), info.batch_size
    dims = call.input.dim() - (mapped.input is not None)
    is_time_major = not call.flags & BATCH_FIRST and dims == (2 if call.flags & SINGLE_STEP else 3)
    if not (_can_fold(call) and is_time_major) or any(axis is not None for axis in mapped.weights):
        runs = [forward_op(*_select(arguments, in_dims, index)) for index in range(count)]
        return [torch.stack(parts) for parts in zip(*runs, strict=True)], [0] * len(runs[0])
    return unfold(forward_op(*fold_call(call, mapped, count).op_arguments()), count)


def fold(tensor: Any, axis: int | None, count: int, row_axis: int = -2) -> Any:
    """The rows of each of `count` samples, one sample after the other."""
    if tensor is None:
        return None
    if axis is None:
        tensor, axis = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(axis, row_axis - 1).flatten(row_axis - 1, row_axis)


def fold_call(call: Call, mapped: Any, count: int) -> Call:
    """For a time-major call with shared weights. `mapped` is a Call of its tensors' mapped axes."""
    parts = {name: fold(getattr(call, name), getattr(mapped, name), count, r) for name, r in ROW_AXES.items()}
    # The kernels' direct entry takes any strides only for the input.
    parts |= {name: part.contiguous() for name, part in parts.items() if part is not None and name != "input"}
    state = [fold(part, axis, count) for part, axis in zip(call.state, mapped.state, strict=True)]
    return call._replace(state=tuple(state), **parts)


def unfold(tensors: Sequence[Tensor], count: int) -> tuple[list[Tensor], list[int]]:
    """With each one's mapped axis."""
    apart = [tensor.unflatten(-2, (count, tensor.shape[-2] // max(count, 1))) for tensor in tensors]
    return apart, [tensor.dim() - 3 for tensor in apart]


def _select(value: Any, axis: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return [_select(item, own, index) for item, own in zip(value, axis, strict=True)]
    return value if axis is None else value.select(axis, index)
