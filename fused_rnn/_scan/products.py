"""torch's products of a tensor that varies with one that is fixed, each seen as an einsum."""

import itertools
import math
from collections.abc import Callable, Sequence
from string import ascii_lowercase, digits
from typing import Any

from .graph import Node, Unfusable, join
from .rearrange import gather, numbering

# Takes a node, the weight's shape as one tall matrix, and a block's first row, transposition and width.
Multiply = Callable[[Node, tuple[int, int], int, bool, int], Node]


def matmul_equation(left: int, right: int) -> str:
    """For operands with that many axes."""
    rows, columns = "m" * (left > 1), "n" * (right > 1)
    return f"...{rows}s,...s{columns}->...{rows}{columns}"


def tensordot_equation(left: int, right: int, dims: Any) -> str:
    (mine,), (theirs,) = ([-1], [0]) if dims == 1 else dims
    first, second = ascii_lowercase[:left], list(ascii_lowercase[left : left + right])
    second[theirs] = first[mine]
    return f"{first},{''.join(second)}"


def spelled_out(equation: str, shapes: Sequence[Sequence[int]]) -> list[str]:
    """A letter for every axis of the operands and the result."""
    if "->" not in equation:
        once = sorted(letter for letter in equation if letter.isalpha() and equation.count(letter) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len(shapes) != 2:
        raise Unfusable(f"calls einsum with {equation!r}")
    counts = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=False)]
    return [
        term.replace("...", digits[:count][::-1])
        for term, count in zip(terms, [*counts, max(counts)], strict=True)
    ]


def contract(
    node: Node, given: dict[str, int], weight: dict[str, int], result: str, multiply: Multiply
) -> Node:
    """`given` and `weight` hold each axis's letter and size. `given` and `result` leave the batch out."""
    letters, summed = "".join(weight), [axis for axis in given | weight if axis not in result]
    if len(summed) != 1 or given.get(summed[0]) != weight.get(summed[0]):
        raise Unfusable("takes a product that does not sum over one axis of both tensors")
    # The weight is a stack of blocks. Each has the summed axis, and on one side of it those that are made.
    before, after = letters.split(summed[0])
    stacked = before if after else before.rstrip("".join(weight.keys() - given.keys()))
    made = after or before[len(stacked) :]
    if not given.keys().isdisjoint(made):
        raise Unfusable("multiplies by blocks whose elements do not lie together")
    depth, width = weight[summed[0]], math.prod(weight[axis] for axis in made)
    height, breadth = (depth, width) if after else (width, depth)
    blocks, units = numbering([weight[axis] for axis in stacked]), numbering(list(given.values()))

    sizes = {axis: max(given.get(axis, 1), weight.get(axis, 1)) for axis in result}
    looped, parts = [axis for axis in result if axis not in made], []
    for indices in itertools.product(*(range(sizes[axis]) for axis in looped)):
        at = dict(zip(looped, indices, strict=True))  # an axis of size 1 is broadcast
        part = units[tuple(at[axis] % size if axis in at else slice(None) for axis, size in given.items())]
        row = height * int(blocks[tuple(at[axis] % weight[axis] for axis in stacked)])
        parts.append(multiply(gather(node, part), (height * blocks.numel(), breadth), row, not after, width))
    order = [*looped, *made]
    return gather(
        join(parts), numbering([sizes[axis] for axis in order]).permute([*map(order.index, result)])
    )
