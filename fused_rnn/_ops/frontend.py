"""From a user's arguments to a Call, and from its results to what a module returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from .call import Call, Engine
from .checks import check_call, check_storage, holds_values
from .marks import Lengths as Lengths
from .marks import with_marks
from .noise import Noise, run_noisy
from .schema import BATCH_FIRST, BIAS, CELLS, RETURN_STATES

State = Tensor | tuple[Tensor, Tensor]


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


def without_none(weights: Any, flags: int) -> tuple[Sequence[Tensor], int]:
    """A single step's weights and flags for the ops, with None gone from the biases."""
    weight_ih, weight_hh, bias_ih, bias_hh, *others = weights
    if bias_ih is None and bias_hh is None:
        return [weight_ih, weight_hh, *others], flags & ~BIAS
    bias = bias_ih if bias_hh is None else bias_hh
    return [torch.zeros_like(bias) if w is None else w for w in weights], flags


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
    mask: Tensor | None,
    noise: Noise | None,
) -> tuple[Any, ...]:
    """Returns what a layer returns."""
    state = () if hx is None else split_state(hx, cell)
    results: Sequence[Any]
    if isinstance(input, PackedSequence):
        if lengths is not None or reset is not None or mask is not None or flags & RETURN_STATES:
            raise ValueError("mask, lengths, reset and return_states cannot be used with a PackedSequence")
        call = Call(input.data, weights, cell, flags & ~BATCH_FIRST, state, input.batch_sizes)
        results = _run_packed(engine, call, input, noise)
    else:
        call = Call(input, weights, cell, flags, state)
        if lengths is not None or reset is not None or mask is not None:
            call = with_marks(call, lengths, reset, mask)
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
