"""A recurrence in torch's own ops, for the transforms that the kernels have no rule for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .graph import Node, Recurrence, in_order

# The others have torch's names.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "through_sigmoid": lambda d, y: d * (y * (1 - y)),
    "through_tanh": lambda d, y: d * (1 - y * y),
    "detach": lambda a: a.detach() if a.requires_grad or _torch.is_transformed() else a,
    "total": lambda a: a.sum(-1, keepdim=True),
    "join": lambda *parts: torch.cat(parts, -1),
}


def evaluate(
    recurrence: Recurrence, operands: Sequence[Any], steps: int, batch: int, reverse: bool
) -> list[Tensor]:
    like = next(operand for operand in operands if operand is not None)
    factory: Any = {"dtype": like.dtype, "device": like.device}

    def compute(node: Node, t: int, *args: Tensor) -> Tensor:
        if node.op == "given":
            operand = operands[node.detail.operand]
            return (operand[t] if node.detail.per_step else operand).expand(batch, node.width)
        if node.op == "literal":
            return torch.full((batch, node.width), float.fromhex(node.detail), **factory)
        if node.op == "spread":
            return args[0].expand(batch, node.width)
        if node.op == "columns":
            return args[0].narrow(1, node.detail, node.width)
        if node.op == "product":
            (operand, _, row, column), transposed = node.detail
            matrix = operands[operand][row:, column:]
            matrix = (matrix.t() if transposed else matrix)[: args[0].shape[1], : node.width]
            return sum(args[1:], args[0] @ matrix)
        return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args).to(like.dtype)

    states = {
        state: torch.zeros(batch, state.width, **factory) if state.detail[1] else operands[state.detail[0]]
        for state, _ in recurrence.carries
    }
    sums = [torch.zeros(outers[0].window.shape, **factory) for outers in recurrence.sums]
    nodes, history = in_order(recurrence.roots()), {}
    for t in reversed(range(steps)) if reverse else range(steps):
        values = dict(states)
        for node in nodes:
            if node not in values:
                values[node] = compute(node, t, *(values[arg] for arg in node.args))
        history[t] = [values[node] for node in recurrence.outputs]
        states = {state: values[following] for state, following in recurrence.carries}
        for index, outers in enumerate(recurrence.sums):
            for left, right, (_, (rows, width), row, column) in outers:
                margins = column, width - column - right.width, row, rows - row - left.width
                sums[index] = sums[index] + F.pad(values[left].t() @ values[right], margins)
    outputs = [torch.stack(parts) for parts in zip(*(history[t] for t in range(steps)), strict=True)]
    return [*outputs, *states.values(), *sums]
