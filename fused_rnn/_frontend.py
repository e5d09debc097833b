"""From a user's call to an engine's: packing, batch_first, unbatched input, and everything random.

The fused kernels and the reference both sit behind this, so one seed gives both the same masks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _modes, _schema
from ._schema import LSTM, Call, Engine

State = Tensor | tuple[Tensor, Tensor]
Lengths = Tensor | Sequence[int]
Noise = tuple[bool, float, float, float]  # training, dropout, recurrent_dropout, zoneout


def has_effect(noise: Noise) -> bool:
    """Outside training, only zoneout does anything."""
    return noise[0] or noise[3] != 0


@_modes.compiled_only_inline
def run_layers(
    engine: Engine,
    cell: int,
    flags: int,
    weights: Sequence[Tensor],
    input: Tensor | PackedSequence,
    hx: Any,
    batch_first: bool,
    lengths: Lengths | None,
    reset: Tensor | None,
    noise: Noise | None,
) -> tuple[Any, ...]:
    """Returns what a module returns."""
    h0, c0 = _checks.split_pair(hx) if cell == LSTM and hx is not None else (hx, None)
    results: Sequence[Any]
    if isinstance(input, PackedSequence):
        call = Call(input.data, weights, cell, flags, h0, c0, input.batch_sizes)
        if lengths is not None or reset is not None or flags & _schema.RETURN_STATES:
            raise ValueError("lengths, reset and return_states cannot be used with a PackedSequence")
        results = _run_packed(engine, call, input, noise)
    elif input.dim() == 3:
        if batch_first:
            input = input.transpose(0, 1)
        if lengths is not None:
            lengths = _as_lengths(lengths, input)
        if reset is not None:
            reset = _as_reset(reset, input, batch_first)
        if noise and has_effect(noise):
            call = Call(input, weights, cell, flags, h0, c0, None, lengths, reset)
            results = _run_noisy(engine, call, noise)
        elif lengths is None and reset is None:  # each argument costs the op time
            results = engine(input, weights, cell, flags, h0, c0)
        else:
            results = engine(input, weights, cell, flags, h0, c0, None, lengths, reset)
        if batch_first:
            # In place where that is possible, since a view could not be detach_()ed.
            output = results[0].transpose_(0, 1) if _modes.is_eager() else results[0].transpose(0, 1)
            results = (output, *results[1:])
    else:
        results = _run_unbatched(engine, Call(input, weights, cell, flags, h0, c0), lengths, reset, noise)

    if cell != LSTM:
        return tuple(results)
    if len(results) == 3:
        return results[0], (results[1], results[2])
    return results[0], (results[1], results[2]), (results[3], results[4])


def run_unbatched_step(engine: Engine, call: Call) -> list[Tensor]:
    """A Cell class's call on anything but a matrix."""
    _checks.check_cell_dims(call.cell, call.input, call.h0, call.c0)
    for state in (call.h0, call.c0):
        if state is not None and state.dim() != 1:
            raise RuntimeError("For unbatched 1-D input, hx should also be 1-D but got 2-D tensor")
    step = call.as_sequence()._replace(flags=call.flags)
    return [_squeeze(state, 0) for state in engine(*step)]


def _run_packed(engine: Engine, call: Call, packed: PackedSequence, noise: Noise | None) -> list[Any]:
    order, inverse = packed.sorted_indices, packed.unsorted_indices
    if order is not None and call.h0 is not None:
        if not (_modes.is_eager() and _has_rows(call.h0, order) and _has_rows(call.c0, order)):
            _checks.check_ahead(call)  # reordering would hide a state with too many rows
        c0 = None if call.c0 is None else call.c0.index_select(1, order)
        call = call._replace(h0=call.h0.index_select(1, order), c0=c0)
    output, *state = _run_noisy(engine, call, noise)
    if inverse is not None:
        state = [part.index_select(1, inverse) for part in state]
    return [PackedSequence(output, packed.batch_sizes, order, inverse), *state]


def _has_rows(state: Tensor | None, order: Tensor) -> bool:
    if not isinstance(state, Tensor):
        return state is None
    return state.shape[1:-1] == order.shape and state.device == order.device


def _run_unbatched(
    engine: Engine, call: Call, lengths: Lengths | None, reset: Tensor | None, noise: Noise | None
) -> list[Tensor]:
    if call.input.dim() != 2:
        family = _schema.FAMILY[call.cell]
        got = f"{call.input.dim()}D tensor" if family == "RNN" else f"{call.input.dim()}D"
        raise ValueError(f"{family}: Expected input to be 2D or 3D, got {got} instead")
    if call.h0 is not None:
        _checks.check_state_dims(call.h0, call.c0, 2)
    input = call.input.unsqueeze(1)
    call = call._replace(
        input=input,
        h0=None if call.h0 is None else call.h0.unsqueeze(1),
        c0=None if call.c0 is None else call.c0.unsqueeze(1),
        lengths=None if lengths is None else torch.atleast_1d(_as_lengths(lengths, input)),
        reset=None if reset is None else _as_reset(reset, input, False).unsqueeze(-1),
    )
    return [_squeeze(result, -2) for result in _run_noisy(engine, call, noise)]


def _squeeze(result: Tensor, dim: int) -> Tensor:
    return result.squeeze_(dim) if _modes.is_eager() else result.squeeze(dim)


def _as_lengths(lengths: Lengths, input: Tensor) -> Tensor:
    if not isinstance(lengths, Tensor):
        lengths = _to_tensor(lengths)
    if (
        lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool
    ) and lengths.numel():
        raise ValueError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.dtype != torch.int64:
        lengths = lengths.long()
    if lengths.is_cpu and not input.is_cpu and _modes.is_plain(lengths):
        _checks.check_length_range(lengths, input.shape[0])  # free here; an assertion on the device
    return _on_device_of(input, lengths)


def _as_reset(reset: Tensor, input: Tensor, batch_first: bool) -> Tensor:
    if not isinstance(reset, Tensor):
        reset = _to_tensor(reset)
    if reset.dtype != torch.bool:
        given, reset = reset, reset != 0
        if _modes.is_plain(given):
            message = "reset must be bool, or hold only 0 and 1"
            if not given.is_cpu or _modes.count_dispatch_modes():  # make_fx refuses to read a value
                torch._assert_async((given == reset).all(), message)
            elif not torch.equal(given, reset):
                raise ValueError(message)
    reset = _on_device_of(input, reset)
    return reset.t() if batch_first and reset.dim() == 2 else reset


def _to_tensor(values: Any) -> Tensor:
    # torch refuses negative strides, as in np.sort(lengths)[::-1].
    return torch.tensor(values.copy() if isinstance(values, np.ndarray) else values, device="cpu")


def _on_device_of(input: Tensor, tensor: Tensor) -> Tensor:
    if tensor.device == input.device:
        return tensor
    is_upload = input.is_cuda and _modes.is_plain(tensor)
    if is_upload and tensor.is_pinned() and not torch.cuda.is_current_stream_capturing():
        tensor = tensor.clone()  # pinned memory is read later, when the caller may have refilled it
    return tensor.to(input.device, non_blocking=tensor.is_cpu)


def _run_noisy(engine: Engine, call: Call, noise: Noise | None) -> Sequence[Tensor]:
    """Draws recurrent dropout's masks, then zoneout's seeds, then each dropout between layers."""
    if noise is None:
        return engine(*call)
    training, dropout, recurrent_dropout, zoneout = noise
    call = call._replace(zoneout=zoneout)
    if not training:
        return engine(*call)
    layers = call.layers()
    count, device = layers * call.directions(), call.input.device
    if recurrent_dropout:
        call = call._replace(dropout_mask=_draw_dropout_mask(call, count, recurrent_dropout))
    if zoneout:
        call = call._replace(zoneout_seeds=torch.randint(2**62, (count,), device=device))
    if not dropout or layers == 1:
        return engine(*call)

    _checks.check_ahead(call)  # slicing would hide a state with too many layers
    output, states = call.input, []
    for layer in range(layers):
        output, *state = engine(*call.layer(layer, F.dropout(output, dropout) if layer else output))
        states.append(state)
    # Final states are (D, B, size) and per-step states (T, D, B, size).
    return [output, *(torch.cat(parts, -3) for parts in zip(*states, strict=True))]


def _draw_dropout_mask(call: Call, count: int, rate: float) -> Tensor:
    batch = call.input.shape[1] if call.batch_sizes is None else int(call.batch_sizes[0])
    # Drawn in float32 whatever the input, so that every dtype gets the same mask.
    draws = torch.rand(count, batch, call.output_size(), dtype=torch.float32, device=call.input.device)
    kept = (draws >= rate).to(torch.promote_types(call.input.dtype, torch.float32))
    return kept / (1 - rate) if rate < 1 else kept
