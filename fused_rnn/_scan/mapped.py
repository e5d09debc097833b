"""A recurrence under vmap. Where the matrices are shared, the mapped axis becomes more batch rows."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .graph import Node, Outer, Recurrence, in_order


class Folding(NamedTuple):
    """A sum would mix the rows of different samples, so its factors are returned, and multiplied outside."""

    recurrence: Recurrence  # without sums
    shared: set[int]  # the operands that all rows have in common: matrices and their biases
    by_row: set[int]
    factors: dict[Node, int]  # those that are among its outputs. The others lie in operands


def plan_folding(recurrence: Recurrence) -> Folding:
    nodes = in_order(recurrence.roots())
    products = [node for node in nodes if node.op == "product"]
    biases = in_order(bias for node in products for bias in node.args[1:])
    shared = {node.detail[0].operand for node in products}
    shared |= {node.detail.operand for node in biases if node.op == "given"}
    by_row = {node.detail[0] for node in nodes if node.op in ("given", "state")}
    sides = [side for outers in recurrence.sums for outer in outers for side in outer[:2]]
    computed = [side for side in dict.fromkeys(sides) if _source(side) is None]
    outputs = (*recurrence.outputs, *(side for side in computed if side not in recurrence.outputs))
    unsummed = recurrence._replace(outputs=outputs, sums=())
    return Folding(unsummed, shared, by_row, {side: outputs.index(side) for side in computed})


def _source(node: Node) -> tuple[int, int] | None:
    """The sequence among the operands that holds its values, and their first column."""
    whole, first = (node.args[0], node.detail) if node.op == "columns" else (node, 0)
    return (whole.detail.operand, first) if whole.op == "given" and whole.detail.per_step else None


def fold(operand: Tensor, axis: int | None, count: int, batch: int) -> Tensor:
    """To count * batch rows. An operand is (T, B, width), less any leading axes, and B may be 1."""
    if axis is None and (operand.dim() < 2 or operand.shape[-2] == 1):
        return operand
    operand = operand.unsqueeze(0) if axis is None else operand.movedim(axis, 0)
    while operand.dim() < 3:
        operand = operand.unsqueeze(1)
    operand = operand.movedim(0, -3)
    return operand.expand(*operand.shape[:-3], count, batch, -1).flatten(-3, -2)


def sums_by_sample(
    sums: Sequence[Sequence[Outer]],
    folding: Folding,
    operands: Sequence[Any],
    outputs: Sequence[Tensor],
    sizes: tuple[int, int, int],
) -> list[Tensor]:
    """Each (count, rows, width), from the folded run. `sizes` are the steps, the count and the batch."""
    steps, count, batch = sizes
    factors: dict[Node, Tensor] = {}

    def factor(node: Node) -> Tensor:
        """(count, steps * batch, width)"""
        if node not in factors:
            source = _source(node)
            whole = operands[source[0]].narrow(-1, source[1], node.width) if source else None
            whole = outputs[folding.factors[node]] if whole is None else whole
            by_sample = whole.expand(steps, count * batch, -1).unflatten(1, (count, batch))
            factors[node] = by_sample.transpose(0, 1).flatten(1, 2)
        return factors[node]

    def term(outer: Outer) -> Tensor:
        left, right, (_, (rows, width), row, column) = outer
        margins = column, width - column - right.width, row, rows - row - left.width
        block = factor(left).mT.bmm(factor(right))
        return F.pad(block, margins) if any(margins) else block

    return [reduce(add, map(term, outers)) for outers in sums]
