"""A recurrence's gradient is another recurrence, which runs the other way. So it has a gradient in turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import compress, pairwise
from operator import add
from typing import NamedTuple

from . import graph
from .graph import Node, Outer, Recurrence, Window, columns, given, in_order, join, lanes, product, where
from .reach import FLAT, Reach, differentiable_args


def _split_ties(d: Node, a: Node, b: Node, loses: Node) -> Node:
    return where(loses, 0, where(lanes("equal", a, b), d * 0.5, d))


def _through_pow(d: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    base = where(lanes("equal", b, 0), 0, d * (b * lanes("pow", a, b - 1)))
    return base, d * where(lanes("equal", a, 0) * (b >= 0), 0, y * lanes("log", a))


# From a node's adjoint d, its value y and its arguments, their adjoints. The corners are torch's.
RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda d, y, a, b: (d, d),
    "sub": lambda d, y, a, b: (d, -d),
    "mul": lambda d, y, a, b: (d * b, d * a),
    "div": lambda d, y, a, b: (d / b, -(d * (y / b))),
    "neg": lambda d, y, a: (-d,),
    "abs": lambda d, y, a: (d * ((a > 0) - (a < 0)),),
    "minimum": lambda d, y, a, b: (_split_ties(d, a, b, a > b), _split_ties(d, a, b, a < b)),
    "maximum": lambda d, y, a, b: (_split_ties(d, a, b, a < b), _split_ties(d, a, b, a > b)),
    "where": lambda d, y, condition, a, b: (None, where(condition, d, 0), where(condition, 0, d)),
    "sqrt": lambda d, y, a: (d / (2 * y),),
    "pow": _through_pow,
    "exp": lambda d, y, a: (d * y,),
    "expm1": lambda d, y, a: (d * (y + 1),),
    "log": lambda d, y, a: (d / a,),
    "log1p": lambda d, y, a: (d / (a + 1),),
    "sin": lambda d, y, a: (d * lanes("cos", a),),
    "cos": lambda d, y, a: (-(d * lanes("sin", a)),),
    "erf": lambda d, y, a: (d * (2 / math.sqrt(math.pi)) * lanes("exp", -(a * a)),),
    "atan": lambda d, y, a: (d / (a * a + 1),),
    "sigmoid": lambda d, y, a: (lanes("through_sigmoid", d, y),),
    "tanh": lambda d, y, a: (lanes("through_tanh", d, y),),
    "through_sigmoid": lambda d, y, a, b: (lanes("through_sigmoid", d, b), d * a * (1 - 2 * b)),
    "through_tanh": lambda d, y, a, b: (lanes("through_tanh", d, b), d * a * (-2 * b)),
    "spread": lambda d, y, a: (graph.total(d),),
    "total": lambda d, y, a: (graph.spread(d, a.width),),
}
# Their values or slopes may be infinite where their arguments are not.
_SINGULAR = {"div", "sqrt", "pow", "exp", "expm1", "log", "log1p"}
_LINEAR = {"add", "sub", "neg", "where", "spread", "total"}
# Quicker to compute again than to store.
_CHEAP = {
    *FLAT,
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "minimum",
    "maximum",
    "where",
    "spread",
    "columns",
    "join",
}
_CHEAP |= {"given", "literal", "through_sigmoid", "through_tanh"}


class Adjoint(NamedTuple):
    """Its operands are those of the forward recurrence, that one's record, and its results' gradients."""

    recurrence: Recurrence
    result_of: dict[int, int]  # for each forward operand that has a gradient. It may need summing to size


def choose_record(forward: Recurrence, needs: frozenset[int]) -> list[Node]:
    """The values of each step that the gradients of the operands in `needs` are computed from."""
    everything = (True,) * (len(forward.outputs) + len(forward.carries) + len(forward.sums))
    roots = _Derivation(forward, needs, everything).adjoint().recurrence.roots()
    nodes = in_order(forward.roots())
    known = set(nodes)
    wanted = set(in_order(roots, lambda node: () if node in known else node.args))
    record: list[Node] = []
    at_hand: set[Node] = set()
    for node in nodes:
        if node.op in _CHEAP and at_hand.issuperset(node.args):
            at_hand.add(node)
        elif node in wanted:
            at_hand.add(node)
            record.append(node)
    return record


def differentiate(
    forward: Recurrence, record: Sequence[Node], needs: frozenset[int], present: Sequence[bool]
) -> Adjoint:
    """`present` says which of the results have a gradient. Any `record` is the last output."""
    recurrence, result_of = _Derivation(forward, needs, present, bool(record)).adjoint()
    stored, first = {}, 0
    for node in record:
        stored[node] = columns(
            given(forward.operand_count, forward.outputs[-1].width, True), first, node.width
        )
        first += node.width
    new = graph.substitute(recurrence.roots(), stored)
    recurrence = recurrence._replace(
        outputs=tuple(new[node] for node in recurrence.outputs),
        carries=tuple((state, new[following]) for state, following in recurrence.carries),
        sums=tuple(tuple(Outer(new[a], new[b], at) for a, b, at in outers) for outers in recurrence.sums),
    )
    return Adjoint(recurrence, result_of)


def _finite_at_zeros(d: Node, value: Node) -> Node:
    return where(lanes("equal", d, 0), where(lanes("abs", value) < math.inf, value, 0), value)


class _Derivation:
    def __init__(
        self, forward: Recurrence, needs: frozenset[int], present: Sequence[bool], has_record: bool = False
    ) -> None:
        self.forward, self.needs, self.present = forward, needs, present
        self.first_incoming = forward.operand_count + 1
        self.nodes = in_order(forward.roots())
        self.varies: set[Node] = set()
        for node in self.nodes:
            passes_on = node.op not in FLAT and not self.varies.isdisjoint(node.args)
            if node.op == "state" or graph.operand_of(node) in needs or passes_on:
                self.varies.add(node)
        self.shares: dict[Node, list[tuple[int, Node]]] = defaultdict(list)  # each with its first column
        self.outers: dict[int, list[Outer]] = defaultdict(list)
        self.reach = self._reach(len(forward.outputs))
        self.doubtful = self._doubtful() if has_record and present[len(forward.outputs) - 1] else set()

    def _reach(self, output_count: int) -> Reach:
        """From the results that have a gradient, counting only that many of the outputs."""
        forward, inputs = self.forward, partial(differentiable_args, live=self.forward.live)
        of_states = self.present[len(forward.outputs) :][: len(forward.carries)]
        sums = compress(forward.sums, self.present[len(forward.outputs) + len(forward.carries) :])
        seeds = [side for outers in sums for outer in outers for side in outer[:2]]
        always = set(in_order([*compress(forward.outputs[:output_count], self.present), *seeds], inputs))
        cones = [set(in_order([following], inputs)) for _, following in forward.carries]
        exits, first_flag = [state for state, _ in forward.carries], self.first_incoming + len(self.present)
        return Reach(always, cones, exits, of_states, first_flag, forward.live)

    def _doubtful(self) -> set[Node]:
        """A record's gradient has zeros for what was not read. These may meet one with an infinite slope."""
        singular: set[Node] = set()
        for node in self.nodes:
            if node.op in _SINGULAR or not singular.isdisjoint(node.args):
                singular.add(node)
        without_record = self._reach(len(self.forward.outputs) - 1)
        return {node for node in singular if not (node.op in _LINEAR or without_record.is_certain(node))}

    def adjoint(self) -> Adjoint:
        incoming_states = self._seed()
        for node in reversed(self.nodes):
            if node.args and self.shares[node]:
                self._pass_back(node, self._gathered(node))
        reached = [node for node in self.nodes if node.op == "given" and self.shares[node]]
        outputs = {node.detail.operand: self._gathered(node) for node in reached if node.detail.per_step}
        result_of = {operand: index for index, operand in enumerate(outputs)}

        carries: list[tuple[Node, Node]] = []
        for (state, _), incoming, ever in zip(
            self.forward.carries, incoming_states, self.reach.ever, strict=True
        ):
            operand, starts_at_zero = state.detail
            if operand in self.needs and not starts_at_zero:
                result_of[operand] = len(outputs) + len(carries)
            if ever or operand in result_of:
                carries.append((incoming, self._gathered(state)))
        # A constant's gradient is summed over time in a state. Two biases of one gate share theirs.
        operand_count, summed = self.first_incoming + len(self.present) + len(incoming_states), {}
        for node in reached:
            if not node.detail.per_step:
                if (share := self._gathered(node)) not in summed:
                    summed[share] = len(outputs) + len(carries)
                    so_far = graph.state(operand_count + len(carries), node.width, True)
                    carries.append((so_far, so_far + share))
                result_of[node.detail.operand] = summed[share]

        sums = tuple(map(tuple, self.outers.values()))
        recurrence = Recurrence(operand_count + len(carries), tuple(outputs.values()), tuple(carries), sums)
        carries += self.reach.carries(recurrence.roots())
        result_of |= {operand: len(outputs) + len(carries) + i for i, operand in enumerate(self.outers)}
        return Adjoint(recurrence._replace(carries=tuple(carries), live=self.forward.live), result_of)

    def _seed(self) -> list[Node]:
        """Returns the states that carry the forward states' adjoints."""
        incoming = enumerate(self.present, self.first_incoming)
        for output, (operand, is_present) in zip(self.forward.outputs, incoming, strict=False):
            if is_present:
                self._send(output, given(operand, output.width, True))
        states = []
        carried = zip(self.forward.carries, self.reach.ever, incoming, strict=False)
        for (_, following), ever, (operand, is_present) in carried:
            states.append(graph.state(operand, following.width, not is_present))
            if ever:
                self._send(following, states[-1])
        for outers, (operand, is_present) in zip(self.forward.sums, incoming, strict=True):
            for left, right, window in outers if is_present else ():
                self._send(left, product(right, window._replace(operand=operand), True, left.width))
                self._send(right, product(left, window._replace(operand=operand), False, right.width))
        return states

    def _send(self, node: Node, share: Node | None, first_column: int = 0) -> None:
        if share is not None and node in self.varies:
            self.shares[node].append((first_column, share))

    def _gathered(self, node: Node) -> Node:
        shares = self.shares[node]
        cuts = sorted({0, node.width, *(cut for at, share in shares for cut in (at, at + share.width))})
        parts = []
        for begin, end in pairwise(cuts):
            terms = [columns(s, begin - at, end - begin) for at, s in shares if at <= begin < at + s.width]
            parts.append(reduce(add, terms) if terms else graph.literal(0, end - begin))
        return join(parts)

    def _pass_back(self, node: Node, d: Node) -> None:
        if node.op == "columns":
            self._send(node.args[0], d, node.detail)
        elif node.op == "join":
            first = 0
            for part in node.args:
                self._send(part, columns(d, first, part.width))
                first += part.width
        elif node.op == "product":
            self._through_product(node, d, *node.detail)
        else:
            shares = RULES[node.op](d, *self.reach.values_for_rule(node, node))
            for arg, share in zip(node.args, shares, strict=True):
                self._send(arg, _finite_at_zeros(d, share) if share and node in self.doubtful else share)

    def _through_product(self, node: Node, d: Node, window: Window, transposed: bool) -> None:
        operand, *bias = node.args
        self._send(operand, product(d, window, not transposed, operand.width))
        for row in bias:
            self._send(row, d)
        if window.operand in self.needs:
            factor = self.reach.guard(node, operand, 0)
            if node in self.doubtful:
                factor = _finite_at_zeros(graph.total(lanes("abs", d)), factor)
            self.outers[window.operand].append(Outer(*((d, factor) if transposed else (factor, d)), window))
