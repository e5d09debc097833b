"""A mask, or packed input, as a call with `lengths`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import axes
from .call import Call, Engine
from .checks import check_call, check_storage, holds_values
from .marks import as_marks, check_marks, live_steps
from .ownership import without_views
from .schema import CELLS


def run_masked(engine: Engine, call: Call, given: Tensor) -> Sequence[Tensor]:
    """Moves each row's live steps to its front, and the results back. Masked steps so cost no products."""
    mask = as_marks(given, "mask", call.input)
    assert mask is not None
    has_others = call.lengths is not None or call.reset is not None
    if has_others or call.input.dim() not in (2, 3) or 0 in call.input.shape:
        check_call(call)
    check_marks(mask, "mask", call.input.shape[:-1])
    mask = axes.to_time_major(mask.unsqueeze(-1), axes.is_unbatched(call), axes.is_batch_first(call))
    return without_views(axes.run_time_major(partial(_run_compacted, engine, mask.squeeze(-1)), call))


def _run_compacted(engine: Engine, mask: Tensor, call: Call) -> list[Tensor]:
    steps, batch = mask.shape
    live = live_steps(call.lengths, mask, steps)
    assert live is not None
    tokens, so_far = torch.arange(steps * batch, device=live.device), live.cumsum(0)
    # A live step follows its row's earlier ones. A masked one moves back by the live steps after it.
    lengths, counts = so_far[-1], torch.arange(1, steps + 1, device=live.device).unsqueeze(1)
    moves = torch.where(live, so_far - counts, lengths - so_far)
    targets = tokens.add(moves.flatten(), alpha=batch)
    sources = tokens.scatter(0, targets, tokens)

    reset = None if call.reset is None else _permuted(call.reset & live, sources, targets)
    input = _permuted(check_storage(call.input, "input"), sources, targets)
    output, *states = engine(call._replace(input=input, lengths=lengths, reset=reset))
    count = CELLS[call.cell].states
    finals, histories = states[:count], states[count:]
    if call.reset is not None and call.directions() == 2:
        # A reset at a row's first live step now lies at t=0, where the reverse direction would ignore it.
        is_cut = (call.reset & live & (so_far == 1))[1:].any(0)
        is_cut = torch.stack([torch.zeros_like(is_cut), is_cut]).repeat(call.layers(), 1).unsqueeze(-1)
        finals = [torch.where(is_cut, 0, final) for final in finals]
    histories = [_permuted(part.transpose(1, 2), targets, sources).transpose(1, 2) for part in histories]
    return [_permuted(output, targets, sources), *finals, *histories]


def _permuted(sequence: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`sequence` is (T, B, ...), and `order` numbers its T * B rows."""
    rows = sequence.flatten(0, 1)
    if rows.requires_grad and holds_values(rows):
        return _Permute.apply(rows, order, inverse).view(sequence.shape)
    return rows.index_select(0, order).view(sequence.shape)


class _Permute(torch.autograd.Function):
    """index_select's own backward pass adds rows up, which takes eight times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def run_padded(engine: Engine, call: Call) -> list[Tensor]:
    """For packed input. A trace of this holds none of the example's lengths but the longest."""
    assert call.batch_sizes is not None
    device = call.input.device
    live = torch.arange(int(call.batch_sizes[0]), device="cpu") < call.batch_sizes.unsqueeze(1)  # (T, B)
    token_at = (live.flatten().cumsum(0) - 1).view_as(live).to(device)
    padded = call._replace(input=call.input[token_at], batch_sizes=None, lengths=live.sum(0).to(device))
    output, *state = engine(padded)
    return [output[live.to(device)], *state]
