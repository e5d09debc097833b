"""Spares the second backward pass of a layer one of its two runs back through time.

Under create_graph, the first pass runs the layer again through scan. The second then has gradients for both
runs: for the results of the kernels, and for the records of the rerun. Sent back together, they cost what
either does. So the kernels' node hands its gradients to the rerun, if it can be sure that they will be used.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _torch

# What has been handed over in each backward pass that is sure to reach a rerun, and has not yet
Waiting = dict[int, Sequence[Tensor | None] | None]


def has_handed_over(waiting: Waiting, gradients: Sequence[Tensor | None]) -> bool:
    is_awaited = _torch.backward_pass() in waiting
    if is_awaited:
        waiting[_torch.backward_pass()] = gradients
    return is_awaited


def offer_rerun(
    ctx: Any, operands: Sequence[Tensor | None], results: Sequence[Tensor], gradients: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Returns the gradients, for the rerun's first backward pass. `ctx` is the kernels' node."""
    if not (_torch.backward_pass and _torch.is_eager() and results[0].is_cpu):
        return gradients
    # detach_() or requires_grad_() may have come since the kernels ran.
    edges = [get_gradient_edge(t).node if t.requires_grad else None for t in operands if t is not None]
    if any(edge is not node for edge, (node, _) in zip(edges, ctx.next_functions, strict=True)):
        return gradients
    ctx.waiting = {} if ctx.waiting is None else ctx.waiting
    link = _Receive.apply(ctx.waiting, *results)
    _torch.postpone(link.grad_fn)
    return _Announce.apply(ctx.waiting, link, *gradients)


class _Receive(torch.autograd.Function):
    """Holds the rerun back for as long as autograd has other work."""

    @staticmethod
    def forward(ctx: Any, waiting: Waiting, *results: Tensor) -> Tensor:
        ctx.waiting, ctx.count = waiting, len(results)
        return results[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *(ctx.waiting.pop(_torch.backward_pass(), None) or [None] * ctx.count)


class _Announce(torch.autograd.Function):
    """A pass that comes through here, and wants the gradient of any operand, goes on to _Receive."""

    @staticmethod
    def forward(ctx: Any, waiting: Waiting, link: Tensor, *gradients: Tensor) -> Any:
        ctx.waiting = waiting
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        ctx.waiting.setdefault(_torch.backward_pass())
        return None, None, *incoming
