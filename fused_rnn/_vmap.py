"""The forward op under vmap. Where the weights are shared, the mapped axis becomes more batch rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from . import _modes, _schema
from ._autograd import forward_op
from ._schema import Call

_ROW_AXIS = {"input": -2, "h0": -2, "c0": -2, "dropout_mask": -2, "lengths": -1, "reset": -1}


def stays_fused(call: Call) -> bool:
    """Whether vmap alone is at work, and on a call that `map_forward` can fold."""
    if not _modes.is_only_mapped() or not _can_fold(call):
        return False
    return not any(map(torch._C._functorch.is_batchedtensor, call.weights))


def _can_fold(call: Call) -> bool:
    # Packed rows are ordered by length, zoneout's draws depend on a row's number, and `saved` is opaque.
    return call.batch_sizes is None and call.zoneout_seeds is None and not call.flags & _schema.SAVE


def map_forward(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Sequence[Tensor], list[int]]:
    """A rule for torch.library.register_vmap: returns the results, and where each has the mapped axis."""
    call, mapped, count = Call(*arguments), dict(zip(Call._fields, axes, strict=False)), info.batch_size
    if not _can_fold(call) or any(axis is not None for axis in mapped["weights"]):  # in exported programs
        runs = [forward_op(*_select(arguments, axes, index)) for index in range(count)]
        return [torch.stack(parts) for parts in zip(*runs, strict=True)], [0] * len(runs[0])

    folded = {}
    for name, row_axis in _ROW_AXIS.items():
        if (tensor := getattr(call, name)) is not None:
            axis = mapped.get(name)
            tensor = tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            folded[name] = tensor.movedim(0, row_axis - 1).flatten(row_axis - 1, row_axis)
            rows = tensor.shape[row_axis]
    results = [result.unflatten(-2, (count, rows)) for result in forward_op(*call._replace(**folded))]
    return results, [result.dim() - 3 for result in results]


def _select(arguments: Any, axes: Any, index: int) -> Any:
    return tree_map(lambda value, axis: value if axis is None else value.select(axis, index), arguments, axes)
