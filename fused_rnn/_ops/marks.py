"""lengths, reset and mask: from what a user passes to tensors on the input's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from . import axes
from .call import Call
from .checks import check_call, check_length_range, check_storage, holds_values

Lengths = Tensor | Sequence[int]


def with_marks(call: Call, lengths: Lengths | None, reset: Tensor | None, mask: Tensor | None) -> Call:
    """The ops take these as (B,) or (T, B), whatever the input's axes."""
    input, unbatched = call.input, axes.is_unbatched(call)
    if not unbatched and input.dim() != 3:
        check_call(call)
    # A device could only assert that lengths are in range. The CPU's kernels check them themselves.
    lengths = as_lengths(lengths, input, None if input.is_cpu else axes.steps_and_batch(call)[0])
    if unbatched and lengths is not None and lengths.dim() == 0:
        lengths = lengths.unsqueeze(0)
    reset = None if reset is None else _time_major(call, reset, "reset")
    if mask is not None:
        if lengths is not None:
            check_call(call._replace(lengths=lengths))
        lengths = live_steps(lengths, _time_major(call, mask, "mask"), axes.steps_and_batch(call)[0])
    return Call(input, call.weights, call.cell, call.flags, call.state, None, lengths, reset)


def _time_major(call: Call, given: Tensor, name: str) -> Tensor:
    marks = as_marks(given, name, call.input)
    assert marks is not None
    check_marks(marks, name, call.input.shape[:-1])
    if axes.is_unbatched(call):
        return marks.unsqueeze(-1)
    return marks.t().contiguous() if axes.is_batch_first(call) else marks


def as_lengths(given: Lengths | None, input: Tensor, steps: int | None) -> Tensor | None:
    """With `steps`, their range is checked if that needs no waiting for a device."""
    if given is None:
        return None
    lengths = _to_tensor(given, "lengths")
    if lengths.dtype != torch.int64:
        is_integer = not (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool)
        if not is_integer and lengths.numel():
            raise ValueError(f"lengths must be integers, got {lengths.dtype}")
        lengths = lengths.long()
    if steps is not None and lengths.is_cpu and holds_values(lengths):
        check_length_range(lengths, steps)
    return _on_device_of(input, lengths)


def as_marks(given: Tensor | None, name: str, input: Tensor) -> Tensor | None:
    """A reset or a mask."""
    if given is None:
        return None
    marks = given = _to_tensor(given, name)
    if marks.dtype != torch.bool:
        marks = given != 0
        if holds_values(given):
            message = f"{name} must be bool, or hold only 0 and 1"
            if not given.is_cpu or _torch.is_watched(given):  # make_fx refuses to read a value
                _torch.assert_without_waiting((given == marks).all(), message)
            elif not torch.equal(given, marks):
                raise ValueError(message)
    return _on_device_of(input, marks)


def check_marks(marks: Tensor | None, name: str, leading: Sequence[int]) -> None:
    if marks is not None and not torch.jit.is_tracing() and marks.shape != leading:
        raise ValueError(
            f"{name} must have the input's shape less its last axis, {tuple(leading)}; "
            f"got {tuple(marks.shape)}"
        )


def live_steps(lengths: Tensor | None, mask: Tensor | None, steps: int) -> Tensor | None:
    """(T, B), as `mask` is: the steps that both leave in."""
    if lengths is None:
        return mask
    if not lengths.is_cpu and holds_values(lengths):
        in_range = ((lengths >= 0) & (lengths <= steps)).all()
        _torch.assert_without_waiting(in_range, "lengths must lie between 0 and the number of steps")
    within = torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths
    return within if mask is None else within & mask


def _to_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return check_storage(values, name)
    # torch refuses negative strides, as in np.sort(lengths)[::-1].
    return torch.tensor(values.copy() if isinstance(values, np.ndarray) else values, device="cpu")


def _on_device_of(input: Tensor, tensor: Tensor) -> Tensor:
    if tensor.device == input.device:
        return tensor
    is_upload = input.is_cuda and holds_values(tensor)
    if is_upload and tensor.is_pinned() and not torch.cuda.is_current_stream_capturing():
        tensor = tensor.clone()  # pinned memory is read later, when the caller may have refilled it
    return tensor.to(input.device, non_blocking=tensor.is_cpu and input.is_cuda)
