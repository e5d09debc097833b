"""One step of a recurrence as a graph. Every node has the batch's rows, and `width` columns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Union
from weakref import WeakValueDictionary

Term = Union["Node", float]


class Unfusable(Exception):
    """Its message completes "the cell cannot be fused, since it ..."."""


class Node:
    """Equal nodes are one object. `op` is one of csrc/core/program.h's, or that of a function below."""

    def __init__(self, op: str, args: tuple["Node", ...], width: int, detail: Any) -> None:
        self.op, self.args, self.width, self.detail = op, args, width, detail
        self.reads_state: bool = op == "state" or any(arg.reads_state for arg in args)

    def __add__(self, other: Term) -> "Node":
        return lanes("add", self, other)

    def __sub__(self, other: Term) -> "Node":
        return lanes("sub", self, other)

    def __rsub__(self, other: Term) -> "Node":
        return lanes("sub", other, self)

    def __mul__(self, other: Term) -> "Node":
        return self if other == 1 else lanes("mul", self, other)

    def __truediv__(self, other: Term) -> "Node":
        return self if other == 1 else lanes("div", self, other)

    def __rtruediv__(self, other: Term) -> "Node":
        return lanes("div", other, self)

    def __neg__(self) -> "Node":
        return lanes("neg", self)

    def __lt__(self, other: Term) -> "Node":
        return lanes("less", self, other)

    def __le__(self, other: Term) -> "Node":
        return lanes("less_equal", self, other)

    def __gt__(self, other: Term) -> "Node":
        return lanes("less", other, self)

    def __ge__(self, other: Term) -> "Node":
        return lanes("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Window(NamedTuple):
    """The part of a matrix that starts at a row and a column."""

    operand: int
    shape: tuple[int, int]
    row: int = 0
    column: int = 0


class Given(NamedTuple):
    operand: int
    per_step: bool  # else the same rows serve every step


class Outer(NamedTuple):
    """Adds the transpose of `left` times `right` to a window of a sum."""

    left: Node
    right: Node
    window: Window


class Recurrence(NamedTuple):
    """Its results are the outputs at every step, each state's last value, and the sums over all steps."""

    operand_count: int
    outputs: tuple[Node, ...]
    carries: tuple[tuple[Node, Node], ...]  # a state, and its next value
    sums: tuple[tuple[Outer, ...], ...] = ()
    live: Node | None = (
        None  # a given column. Where it is 0 a row keeps its states, and adds nothing to a result
    )

    def roots(self) -> list[Node]:
        terms = [side for outers in self.sums for outer in outers for side in (outer.left, outer.right)]
        return [*(node for carry in self.carries for node in carry), *self.outputs, *terms]


_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _node(op: str, args: Sequence[Node], width: int, detail: Any = None) -> Node:
    key = op, tuple(args), width, detail
    return _nodes.get(key) or _nodes.setdefault(key, Node(*key))


def given(operand: int, width: int, per_step: bool) -> Node:
    return _node("given", (), width, Given(operand, per_step))


def state(operand: int, width: int, starts_at_zero: bool = False) -> Node:
    """With `starts_at_zero`, `operand` only tells the state from others."""
    return _node("state", (), width, (operand, starts_at_zero))


def literal(value: float, width: int) -> Node:
    return _node("literal", (), width, float(value).hex())  # as text, NaN equals itself and -0 differs from 0


def lanes(op: str, *terms: Term) -> Node:
    """Element by element. Numbers and single columns are repeated."""
    width = max(term.width for term in terms if isinstance(term, Node))
    args = [spread(term, width) if isinstance(term, Node) else literal(term, width) for term in terms]
    return _node(op, args, width)


def where(condition: Node, chosen: Term, other: Term) -> Node:
    return lanes("where", condition, chosen, other)


def detach(node: Node) -> Node:
    return _node("detach", [node], node.width)


def spread(node: Node, width: int) -> Node:
    return node if node.width == width else _node("spread", [node], width)


def total(node: Node) -> Node:
    """Of each row."""
    return node if node.width == 1 else _node("total", [node], 1)


def product(node: Node, window: Window, transposed: bool, width: int, bias: Node | None = None) -> Node:
    """`node` times the window, or its transpose. `bias` is one row of a given."""
    return _node("product", [node] if bias is None else [node, bias], width, (window, transposed))


def columns(node: Node, first: int, width: int) -> Node:
    if width == node.width:
        return node
    if node.op == "columns":
        return columns(node.args[0], node.detail + first, width)
    if node.op == "literal":
        return _node("literal", (), width, node.detail)
    if node.op == "join":
        parts = []
        for part in node.args:
            begin, end = max(first, 0), min(first + width, part.width)
            parts += [columns(part, begin, end - begin)] if begin < end else []
            first -= part.width
        return join(parts)
    if _adds_stored_values(node):  # so that the gates' sums need no pass of their own
        return lanes("add", *(columns(arg, first, width) for arg in node.args))
    return _node("columns", [node], width, first)


def _adds_stored_values(node: Node, depth: int = 3) -> bool:
    stored = ("product", "given", "state", "join")
    return (
        node.op == "add"
        and depth > 0
        and all(arg.op in stored or _adds_stored_values(arg, depth - 1) for arg in node.args)
    )


def join(parts: Iterable[Node]) -> Node:
    """Side by side."""
    flat = [piece for part in parts for piece in (part.args if part.op == "join" else [part])]
    return flat[0] if len(flat) == 1 else _node("join", flat, sum(part.width for part in flat))


def in_order(
    roots: Iterable[Any], inputs: Callable[[Any], Iterable[Any]] = lambda node: node.args
) -> list[Any]:
    """The roots and all that they read, each after its inputs."""
    order: list[Any] = []
    seen, stack = set(), [(None, iter(roots))]
    while stack:
        following = next((item for item in stack[-1][1] if item not in seen), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(inputs(following))))
    return order[:-1]


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> dict[Node, Node]:
    """What each root becomes."""
    new = dict(replacements)
    for node in in_order(roots, lambda node: () if node in replacements else node.args):
        if node not in new:
            args = [new[arg] for arg in node.args]
            new[node] = (
                columns(args[0], node.detail, node.width)
                if node.op == "columns"
                else join(args)
                if node.op == "join"
                else _node(node.op, args, node.width, node.detail)
            )
    return new


def operand_of(node: Node) -> int | None:
    """The one that it reads at every step: a given's rows, or a product's matrix."""
    source = node.detail[0] if node.op == "product" else node.detail
    return source.operand if node.op in ("given", "product") else None


def operands_of(recurrence: Recurrence) -> set[int]:
    return {operand for operand in map(operand_of, in_order(recurrence.roots())) if operand is not None}
