"""torch's functions of whole rows, or of their last axes, in the graph's operations."""

from collections.abc import Callable
from typing import Any

from .graph import Node, Unfusable, columns, detach, join, lanes, total, where


def for_each_run(node: Node, length: int, function: Callable[[Node], Node]) -> Node:
    """Applies `function` to each run of `length` columns."""
    return join(function(columns(node, first, length)) for first in range(0, node.width, length))


def mean(node: Node) -> Node:
    return total(node) / node.width


def variance(node: Node, correction: float) -> Node:
    centred = node - mean(node)
    return total(centred * centred) / max(node.width - correction, 0)


def root(squares: Node) -> Node:
    """With a gradient of zero at zero, as torch's norms have."""
    is_zero = lanes("equal", squares, 0)
    return where(is_zero, 0, lanes("sqrt", where(is_zero, 1, squares)))


def length(node: Node, order: Any) -> Node:
    if order not in (None, 1, 2, "fro"):
        raise Unfusable(f"takes a norm of order {order}")
    return total(lanes("abs", node)) if order == 1 else root(total(node * node))


def scaled_by_mean_square(node: Node, eps: float) -> Node:
    return node * (1 / lanes("sqrt", mean(node * node) + eps))


def standardized(node: Node, eps: float) -> Node:
    return scaled_by_mean_square(node - mean(node), eps)


def largest(node: Node) -> Node:
    """By halves, which may overlap. It has no gradient."""
    node = detach(node)
    while node.width > 1:
        half = (node.width + 1) // 2
        node = lanes("maximum", columns(node, 0, half), columns(node, node.width - half, half))
    return node


def log_softmax(node: Node) -> Node:
    shifted = node - largest(node)
    return shifted - lanes("log", total(lanes("exp", shifted)))


def softmax(node: Node) -> Node:
    powers = lanes("exp", node - largest(node))
    return powers / total(powers)
