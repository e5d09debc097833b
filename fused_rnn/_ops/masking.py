"""A mask, or packed input, as a call with lengths: for the operators that take nothing else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .call import Call, Engine


def run_compacted(engine: Engine, call: Call) -> Sequence[Tensor]:
    """Moves each row's live steps to its front, and the output back. Not for resets or histories."""
    if (live := call.mask()) is None:
        return engine(call)
    so_far = live.long().cumsum(0)
    # A live step follows its row's earlier ones. The masked ones fill the row from its end.
    times = torch.arange(live.size(0), device=live.device).unsqueeze(1)
    places = torch.where(live, so_far - 1, live.size(0) - 1 - times + so_far).unsqueeze(-1)
    input = torch.zeros_like(call.input).scatter(0, places.expand_as(call.input), call.input)
    output, *state = engine(call._replace(input=input, lengths=so_far[-1]))
    return [output.gather(0, places.expand_as(output)), *state]


def padding_of(batch_sizes: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """For each of (T, B) places: whether packed input has a token there, and that one or the one before."""
    live = torch.arange(batch, device="cpu") < batch_sizes.unsqueeze(1)
    return live, (live.flatten().cumsum(0) - 1).view_as(live)


def run_padded(engine: Engine, call: Call) -> list[Tensor]:
    """For packed input. A trace of this holds none of the example's lengths but the longest."""
    assert call.batch_sizes is not None
    device = call.input.device
    live, tokens = padding_of(call.batch_sizes, int(call.batch_sizes[0]))
    input = call.input[tokens.to(device)]
    padded = call._replace(input=input, batch_sizes=None, lengths=live.sum(0).to(device))
    output, *state = engine(padded)
    return [output[live.to(device)], *state]
