"""The forward op's `saved`, as csrc/binding/stack.h lays it out: its size, and the numbers in its bytes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import _C, spec_of
from .._ops import axes
from .._ops.call import Call
from .._ops.schema import RECOMPUTE


def _is_cuda(call: Call) -> bool:
    return call.input.is_cuda


def _row(call: Call) -> dict[str, Any]:
    spec = spec_of(call.cell, call.flags, call.input.dtype, *map(int, call.sizes()))
    return _C.saved_row(spec, bool(call.flags & RECOMPUTE), _is_cuda(call))


def _rows(call: Call, batch: int, tokens: int) -> int:
    """In one direction of one layer."""
    return batch + tokens // _C.CHECKPOINT_STEPS if call.flags & RECOMPUTE else tokens


def saved_bytes(call: Call, batch: int, tokens: int) -> int:
    outputs = (call.layers() - 1) * tokens * call.sizes().outputs * call.input.dtype.itemsize
    return (
        call.directions() * (call.layers() * _rows(call, batch, tokens) * _row(call)["bytes"] + outputs)
        + _C.SEAL_BYTES
    )


class Parts(NamedTuple):
    """Hooks that cast or compress saved tensors must see numbers, and those of like size together."""

    numbers: list[Tensor]
    exact: list[Tensor]  # layer norm's scales, whose sizes differ too much, and the seal


def _views(call: Call, saved: Tensor | None) -> tuple[Tensor, Parts]:
    if call.batch_sizes is None:
        steps, batch = axes.steps_and_batch(call)
        tokens = steps * batch
    else:
        batch, tokens = int(call.batch_sizes[0]), len(call.input)
    if saved is None:
        saved = torch.empty(saved_bytes(call, batch, tokens), dtype=torch.uint8, device=call.input.device)
    row, dtype = _row(call), call.input.dtype
    shape = torch.Size([call.layers() * call.directions(), _rows(call, batch, tokens), row["bytes"]])
    rows, outputs, seal = saved.tensor_split([shape.numel(), -_C.SEAL_BYTES])
    live = (
        tokens if call.lengths is None or _is_cuda(call) else int(call.lengths.sum())
    )  # the CPU skips padding
    rows = rows.view(shape)[:, : _rows(call, batch, live)]
    dtypes = {4: torch.float32, dtype.itemsize: dtype}
    runs = [run for run in row["runs"] if run["begin"] < row["scales"]]
    numbers = [rows[..., run["begin"] : run["end"]].view(dtypes[run["itemsize"]]) for run in runs]
    numbers = [part for part in (*numbers, outputs.view(dtype)) if part.numel()]
    return saved, Parts(numbers, [rows[..., row["scales"] :], seal])


def take_apart(call: Call, saved: Tensor) -> Parts:
    return Parts(
        *(
            [view.clone(memory_format=torch.contiguous_format) for view in views]
            for views in _views(call, saved)[1]
        )
    )


def put_together(call: Call, parts: Parts) -> Tensor:
    saved, views = _views(call, None)
    for view, part in zip(views.numbers + views.exact, parts.numbers + parts.exact, strict=True):
        view.copy_(part)
    return saved
