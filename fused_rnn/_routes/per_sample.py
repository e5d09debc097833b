"""The weights' gradients of a call, for each of its rows apart."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .._ops import axes, kernels
from .._ops.call import FIRST_WEIGHT, Call
from .._ops.schema import BY_ROW
from .._scan.layers import run_stack
from ..reference import _Activations
from .grad import pull_back
from .vmap import ROW_AXES


def backward_by_row(
    apart: Sequence[bool],
    call: Call,
    dtype: torch.dtype | None,
    saved: Tensor,
    incoming: tuple[Any, ...],
    needs: Sequence[bool],
) -> tuple[list[Tensor], list[Tensor]]:
    """What the CPU's `kernels.backward` gives, and the rows' gradients of the weights that `apart` marks.

    Those include each one that `needs` does.
    """
    call = call._replace(flags=call.flags | BY_ROW)
    found = kernels.backward(call, dtype, saved, incoming, [*needs[:FIRST_WEIGHT], *apart])
    others = sum(needs[:FIRST_WEIGHT])
    sums = [rows.sum(0) for rows in compress(found[others:], compress(needs[FIRST_WEIGHT:], apart))]
    return found[:others] + sums, found[others:]


@torch.no_grad()
def rerun_by_row(
    call: Call, incoming: Sequence[Any], needs: Sequence[bool], rows: Tensor, activations: dict[str, Any]
) -> Sequence[Tensor]:
    """For any call, through scan. `incoming` are the results' gradients, and `needs` marks weights."""
    call, incoming = _padded_time_major(call, list(incoming))
    call = call._replace(input=call.input.to(call.weights[0].dtype))  # it may have run under autocast

    def of_row(row: Tensor) -> Sequence[Tensor]:
        def own(tensor: Any, axis: int = -2) -> Any:
            return None if tensor is None else tensor.index_select(axis, row.view(1))

        parts = {name: own(getattr(call, name), axis) for name, axis in ROW_AXES.items()}
        single = call.map_state(own)._replace(**parts)
        return pull_back(
            lambda *weights: run_stack(single._replace(weights=weights), _Activations(**activations), row),
            [weight.detach() for weight in call.weights],
            needs,
            list(map(own, incoming)),
        )

    return torch.vmap(of_row)(rows)


def _padded_time_major(call: Call, incoming: list[Any]) -> tuple[Call, list[Any]]:
    if call.batch_sizes is None:
        if incoming[0] is not None:
            incoming[0] = axes.to_time_major(incoming[0], False, axes.is_batch_first(call))
        return axes.time_major(call), incoming
    if incoming[0] is not None:
        incoming[0] = pad_packed_sequence(PackedSequence(incoming[0], call.batch_sizes))[0]
    input, lengths = pad_packed_sequence(PackedSequence(call.input, call.batch_sizes))
    return call._replace(input=input, batch_sizes=None, lengths=lengths.to(input.device)), incoming
