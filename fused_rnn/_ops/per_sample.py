"""The weights' gradients of a call that has been made, for each of its rows apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .._scan.layers import run_stack
from ..reference import _Activations
from . import axes
from .call import Call
from .grad import pull_back
from .vmap import ROW_AXES


@torch.no_grad()
def per_sample_gradients(
    call: Call, incoming: Sequence[Any], rows: Tensor, activations: dict[str, Any]
) -> list[tuple[Tensor, Tensor]]:
    """Each weight that wants a gradient, with one for each of `rows`. `incoming` are the results'."""
    if not any(needs := [weight.requires_grad for weight in call.weights]):
        return []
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

    wanting = [weight for weight in call.weights if weight.requires_grad]
    return list(zip(wanting, torch.vmap(of_row)(rows), strict=True))


def _padded_time_major(call: Call, incoming: list[Any]) -> tuple[Call, list[Any]]:
    if call.batch_sizes is None:
        if incoming[0] is not None:
            incoming[0] = axes.to_time_major(incoming[0], False, axes.is_batch_first(call))
        return axes.time_major(call), incoming
    if incoming[0] is not None:
        incoming[0] = pad_packed_sequence(PackedSequence(incoming[0], call.batch_sizes))[0]
    input, lengths = pad_packed_sequence(PackedSequence(call.input, call.batch_sizes))
    return call._replace(input=input, batch_sizes=None, lengths=lengths.to(input.device)), incoming
