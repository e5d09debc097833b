"""Which gradients the running backward pass has a use for."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import _torch


def asked_for(ctx: Any, needs: Sequence[bool], present: Sequence[int]) -> list[bool]:
    """`needs`, less what this backward pass would discard: autograd.grad(y, x) wants no weight's gradient.

    `present` says which entries of `needs` stand for tensors.
    """
    asked = list(needs)
    # The engine answers for a leaf that autograd.grad does want by raising, which is slow: once is enough.
    with suppress(RuntimeError):
        for index, (node, _) in zip(reversed(present), reversed(ctx.next_functions), strict=True):
            asked[index] = needs[index] and _torch.will_execute(node)
    return asked
