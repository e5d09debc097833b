"""A recurrence and its tangent are one recurrence with twice the state."""

from functools import reduce
from operator import add
from typing import NamedTuple

from . import graph
from .adjoint import RULES
from .graph import Node, Outer, Recurrence, columns, in_order, join, product
from .reach import FLAT, Reach, differentiable_args


class Tangent(NamedTuple):
    """Its operands are those of the recurrence, and then a tangent for each."""

    recurrence: Recurrence
    values: list[int]  # where each of the recurrence's results is among its own
    tangents: list[int]  # and that result's tangent


def push_forward(forward: Recurrence, moving: frozenset[int]) -> Tangent:
    """`moving` are the operands that have a tangent."""
    shift, reach = forward.operand_count, _reach(forward, moving)
    found: dict[Node, Node] = {}  # what is missing is zero

    def of(node: Node) -> Node:
        return found.get(node) or graph.literal(0, node.width)

    def terms(node: Node) -> list[Node | None]:
        if node.op == "state":
            return [graph.state(node.detail[0] + shift, node.width, node.detail[0] not in moving)]
        if node.op == "given" and node.detail.operand in moving:
            return [graph.given(node.detail.operand + shift, node.width, node.detail.per_step)]
        if node.op == "product":
            (operand, *bias), (window, transposed) = node.args, node.detail
            factors = [(found[operand], window)] if operand in found else []
            if window.operand in moving:
                factors.append((operand, window._replace(operand=window.operand + shift)))
            return [*(product(*pair, transposed, node.width) for pair in factors), *map(found.get, bias)]
        if node.op in FLAT or found.keys().isdisjoint(node.args):
            return []
        if node.op == "join":
            return [join(map(of, node.args))]
        if node.op == "columns":
            return [columns(found[node.args[0]], node.detail, node.width)]
        if node.op in ("spread", "total"):
            moved = found[node.args[0]]
            return [graph.total(moved) if node.op == "total" else graph.spread(moved, node.width)]
        if node.op == "where":
            return [graph.where(node.args[0], of(node.args[1]), of(node.args[2]))]
        # Lane by lane, a derivative is its own transpose.
        rule, moved_args = RULES[node.op], [(i, arg) for i, arg in enumerate(node.args) if arg in found]
        return [rule(found[arg], *reach.values_for_rule(node, arg))[i] for i, arg in moved_args]

    for node in in_order(forward.roots()):
        if present := [term for term in terms(node) if term is not None]:
            found[node] = reduce(add, present)

    def of_sum(outers: tuple[Outer, ...]) -> tuple[Outer, ...]:
        moved = [Outer(found[left], right, at) for left, right, at in outers if left in found]
        moved += [Outer(left, found[right], at) for left, right, at in outers if right in found]
        return tuple(moved) or (outers[0]._replace(left=of(outers[0].left)),)

    recurrence = Recurrence(
        2 * shift + len(forward.carries),
        (*forward.outputs, *map(of, forward.outputs)),
        (*forward.carries, *((of(state), of(following)) for state, following in forward.carries)),
        (*forward.sums, *map(of_sum, forward.sums)),
        forward.live,
    )
    flags = reach.carries(recurrence.roots())
    values: list[int] = []
    tangents: list[int] = []
    for results, skipped in (forward.outputs, 0), (forward.carries, 0), (forward.sums, len(flags)):
        first, count = 2 * len(values) + skipped, len(results)
        values += range(first, first + count)
        tangents += range(first + count, first + 2 * count)
    return Tangent(recurrence._replace(carries=(*recurrence.carries, *flags)), values, tangents)


def _reach(forward: Recurrence, moving: frozenset[int]) -> Reach:
    nodes = in_order(forward.roots())

    def downstream(sources: set[Node]) -> set[Node]:
        for node in nodes:
            if not sources.isdisjoint(differentiable_args(node, forward.live)):
                sources.add(node)
        return sources

    always = downstream({node for node in nodes if graph.operand_of(node) in moving})
    cones, exits = [downstream({state}) for state, _ in forward.carries], [new for _, new in forward.carries]
    start = [state.detail[0] in moving for state, _ in forward.carries]
    return Reach(always, cones, exits, start, 2 * forward.operand_count, forward.live)
