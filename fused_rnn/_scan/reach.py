"""Where autograd has no derivative, the kernels have a zero one, of which an infinite slope would make NaN.

A last state may get no gradient, and a first one may have no tangent. That can last for several steps, or
come round again, so a flag travels with each state's derivative.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from . import graph
from .graph import Node, in_order, lanes, where

FLAT = {"detach", "less", "less_equal", "equal", "round"}


def differentiable_args(node: Node, live: Node | None) -> Sequence[Node]:
    """In a row that is live."""
    if node.op != "where":
        return () if node.op in FLAT else node.args
    return node.args[1:2] if live and node.args[0] is graph.spread(live, node.width) else node.args[1:]


class Reach:
    """Which nodes have a derivative at a step."""

    def __init__(
        self,
        always: set[Node],  # these have one whatever the states do
        cones: Sequence[set[Node]],  # these, if that state's has come into the step
        exits: Sequence[Node],  # where each state's leaves the step
        start: Sequence[bool],  # whether each has one at first
        first_operand: int,  # of as many as there are states, which the flags may take
        live: Node | None,
    ) -> None:
        self.always, self.cones, self.exits, self.start, self.live = always, cones, exits, start, live
        self.changes = [graph.state(first_operand + index, 1, True) for index in range(len(cones))]
        self.patterns: set[tuple[bool, ...]] = set()
        pattern = tuple(start)
        while pattern not in self.patterns:
            self.patterns.add(pattern)
            pattern = tuple(self._has_one(node, pattern) for node in exits)
        self.ever = [any(column) for column in zip(*self.patterns, strict=True)]

    def is_certain(self, node: Node) -> bool:
        return all(self._has_one(node, pattern) for pattern in self.patterns)

    def guard(self, node: Node, value: Node, otherwise: float) -> Node:
        """`value` at the steps where `node` has a derivative."""
        is_harmless = value.op == "literal" or self.is_certain(node)
        return value if is_harmless else where(self._flag(node), value, otherwise)

    def values_for_rule(self, node: Node, differentiated: Node) -> list[Node]:
        """Its value and arguments, or 1 where `differentiated` has no derivative: there slopes are finite."""
        values = [node, *node.args]
        return values if node.op == "where" else [self.guard(differentiated, value, 1) for value in values]

    def carries(self, roots: Iterable[Node]) -> list[tuple[Node, Node]]:
        """Of the flags that the roots read. Each state holds whether its flag differs from the first."""
        carried: dict[Node, Node] = {}
        roots = list(roots)
        while wanted := {*in_order([*roots, *carried.values()])}.intersection(self.changes) - carried.keys():
            for change, node, start in zip(self.changes, self.exits, self.start, strict=True):
                if change in wanted:
                    following = 1 - self._flag(node) if start else self._flag(node)
                    carried[change] = where(self.live, following, change) if self.live else following
        return list(carried.items())

    def _has_one(self, node: Node, pattern: Sequence[bool]) -> bool:
        return node in self.always or any(node in self.cones[i] for i, has in enumerate(pattern) if has)

    def _flag(self, node: Node) -> Node:
        if self.is_certain(node):
            return graph.literal(1, 1)
        states = zip(self.changes, self.start, self.cones, self.ever, strict=True)
        flags = [
            1 - change if start else change for change, start, cone, ever in states if ever and node in cone
        ]
        return reduce(partial(lanes, "maximum"), flags) if flags else graph.literal(0, 1)
