"""From a user's arguments to a Call, and from its results to what a module returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from . import axes
from .call import Call, Engine
from .checks import check_call, check_length_range, check_storage, holds_values
from .noise import Noise, run_noisy
from .schema import BATCH_FIRST, CELLS, RETURN_STATES

State = Tensor | tuple[Tensor, Tensor]
Lengths = Tensor | Sequence[int]


def split_state(hx: Any, cell: int) -> tuple[Any, ...]:
    """`hx` is not None."""
    kind = CELLS[cell]
    if kind.states == 1:
        return (hx,)
    if len(hx) != kind.states:
        raise RuntimeError(f"{kind.name} expects two hidden states, (h, c), got {len(hx)}")
    for part in hx:
        if part is None:
            raise TypeError(f"the {kind.family}'s state must be two tensors, (h, c), or None as a whole")
    return tuple(hx)


def join_state(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


@_torch.compiled_only_inline
def run_layers(
    engine: Engine,
    cell: int,
    flags: int,
    weights: Sequence[Tensor],
    input: Tensor | PackedSequence,
    hx: Any,
    lengths: Lengths | None,
    reset: Tensor | None,
    noise: Noise | None,
) -> tuple[Any, ...]:
    """Returns what a layer returns."""
    state = () if hx is None else split_state(hx, cell)
    results: Sequence[Any]
    if isinstance(input, PackedSequence):
        if lengths is not None or reset is not None or flags & RETURN_STATES:
            raise ValueError("lengths, reset and return_states cannot be used with a PackedSequence")
        call = Call(input.data, weights, cell, flags & ~BATCH_FIRST, state, input.batch_sizes)
        results = _run_packed(engine, call, input, noise)
    else:
        call = Call(input, weights, cell, flags, state)
        if lengths is not None or reset is not None:
            call = axes.with_lengths_and_reset(call, _as_lengths(lengths, call), _as_reset(reset, input))
        results = engine(call) if noise is None else run_noisy(engine, call, noise)

    end = 1 + CELLS[cell].states
    if end == 2:
        return tuple(results)
    if flags & RETURN_STATES:
        return results[0], tuple(results[1:end]), tuple(results[end:])
    return results[0], tuple(results[1:])


def _run_packed(engine: Engine, call: Call, packed: PackedSequence, noise: Noise | None) -> list[Any]:
    order, inverse = packed.sorted_indices, packed.unsorted_indices
    if order is not None and call.state:
        if not (holds_values(order) and all(_has_rows(part, order) for part in call.state)):
            check_call(call)  # reordering would hide a state with too many rows
        call = call.map_state(lambda part: check_storage(part, "hx").index_select(1, order))
    output, *state = engine(call) if noise is None else run_noisy(engine, call, noise)
    if inverse is not None:
        state = [part.index_select(1, inverse) for part in state]
    return [PackedSequence(output, packed.batch_sizes, order, inverse), *state]


def _has_rows(part: Any, order: Tensor) -> bool:
    return isinstance(part, Tensor) and part.shape[1:-1] == order.shape and part.device == order.device


def _as_lengths(given: Lengths | None, call: Call) -> Tensor | None:
    if given is None:
        return None
    lengths = _to_tensor(given, "lengths")
    if lengths.dtype != torch.int64:
        is_integer = not (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool)
        if not is_integer and lengths.numel():
            raise ValueError(f"lengths must be integers, got {lengths.dtype}")
        lengths = lengths.long()
    if lengths.is_cpu and not call.input.is_cpu and call.input.dim() > 1 and holds_values(lengths):
        check_length_range(lengths, axes.steps_and_batch(call)[0])  # free here; an assertion on the device
    return _on_device_of(call.input, lengths)


def _as_reset(given: Tensor | None, input: Tensor) -> Tensor | None:
    if given is None:
        return None
    reset = given = _to_tensor(given, "reset")
    if reset.dtype != torch.bool:
        reset = given != 0
        if holds_values(given):
            message = "reset must be bool, or hold only 0 and 1"
            if not given.is_cpu or _torch.is_watched(given):  # make_fx refuses to read a value
                _torch.assert_without_waiting((given == reset).all(), message)
            elif not torch.equal(given, reset):
                raise ValueError(message)
    return _on_device_of(input, reset)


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
