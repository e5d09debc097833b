"""Which gradients the running backward pass has a use for."""

from collections.abc import Sequence
from typing import Any

from .. import _torch


def asked_for(ctx: Any, needs: Sequence[bool], present: Sequence[int]) -> list[bool]:
    """`needs`, less what this backward pass would discard: autograd.grad(y, x) wants no weight's gradient.

    `present` says which entries of `needs` stand for tensors.
    """
    # The engine answers for a leaf that autograd.grad does want by raising, which is slow: once is enough.
    asked, asks_leaves = list(needs), True
    for index, (node, _) in zip(reversed(present), reversed(ctx.next_functions), strict=True):
        if needs[index] and (asks_leaves or not hasattr(node, "variable")):
            try:
                asked[index] = _torch.will_execute(node)
            except RuntimeError:
                asks_leaves = False
    return asked
