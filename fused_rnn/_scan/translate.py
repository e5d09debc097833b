"""Turns a tape into a Recurrence."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from operator import add
from typing import Any, NamedTuple

import torch

from . import graph, products, rows
from .elementwise import ARITHMETIC, DROPOUTS, LOGIC
from .graph import Node, Recurrence, Unfusable, Window, join, where
from .rearrange import JOINS, REARRANGERS, gather, numbering, rearrange, without
from .tape import Entry, Slot, decode


class Step(NamedTuple):
    """All that a fused scan depends on, but for the values of its tensors."""

    entries: tuple[Entry, ...]
    inputs: tuple[Slot, ...]
    state: tuple[Slot, ...]
    results: tuple[Slot, ...]
    outputs: int  # how many of the states are returned for every step
    has_mask: bool
    has_cuts: bool
    has_autocast: bool

    def narrowest(self) -> int:
        """The bytes of the narrowest float that the cell is given, or that autocast uses."""
        sizes = [slot.dtype.itemsize for slot in (*self.inputs, *self.state) if slot.dtype.is_floating_point]
        return 2 if self.has_autocast else min(sizes)


class Translation(NamedTuple):
    """The operands are the inputs, the states, the mask, the cuts, and then the constants."""

    recurrence: Recurrence
    constants: list[tuple[int, tuple[int, ...]]]  # each one's number on the tape, and the shape to give it


_CASTS = {"to", "type", "type_as", "as_tensor", "cpu", "cuda", "float", "double", "half", "bfloat16", "bool"}
_CASTS |= {"int", "long"}
_COPIES = {*JOINS, "repeat", "tile", "flip", "fliplr", "roll"}
_VIEWS = {"detach", "data", *REARRANGERS} - _COPIES
_ITSELF_OR_A_COPY = {"contiguous", "pos", "positive", *DROPOUTS, *_CASTS}
_ON_COUNTS = {"add", "radd", "sub", "rsub", "mul", "rmul", "neg", "where", *_CASTS}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
Placed = tuple[Node, int]  # with the axis at which its tensor has the batch. The others make up its columns


def _width(shape: Sequence[int]) -> int:
    return math.prod(shape[1:])


class Translator:
    """Follows the batch's axis through a tape. calls.py adds the functions that need a rule each."""

    def __init__(self, step: Step) -> None:
        self.step, self.batch = step, step.inputs[0].shape[0]
        mask_operand = len(step.inputs) + len(step.state)
        self.live = graph.given(mask_operand, 1, True) if step.has_mask else None
        self.cuts = graph.given(mask_operand + 1, 1, True) if step.has_cuts else None
        self.first_constant = mask_operand + 2
        self.constants: dict[tuple[int, tuple[int, ...], bool], int] = {}
        self.nodes: dict[int, Node] = {}
        self.axes: dict[int, int] = defaultdict(int)  # where each has the batch
        self.bounds: dict[int, float] = {}  # on the sizes of integers that have been made from booleans
        self.shared = {slot.number for slot in (*step.inputs, *step.state)}  # these have aliases

    def run(self) -> Translation:
        step = self.step
        for operand, slot in enumerate(step.inputs):
            self.nodes[slot.number] = self.guard(graph.given(operand, _width(slot.shape), True))
        states = [graph.state(i, _width(slot.shape)) for i, slot in enumerate(step.state, len(step.inputs))]
        entering = [where(self.cuts, 0, state) for state in states] if self.cuts else states
        self.nodes |= {slot.number: self.guard(node) for slot, node in zip(step.state, entering, strict=True)}
        for entry in step.entries:
            self.enter(entry)
        before, after = ([slot.dtype for slot in slots] for slots in (step.state, step.results))
        if before != after and len(set(after)) > 1 and step.narrowest() > 2:
            raise Unfusable("changes its state's dtypes from step to step")
        results = [self.broadcast(slot, slot.shape) for slot in step.results]
        outputs = tuple(map(self.guard, results[: step.outputs]))
        if self.live:
            results = [where(self.live, new, old) for new, old in zip(results, entering, strict=True)]
        carries = tuple(zip(states, results, strict=True))
        recurrence = Recurrence(self.first_constant + len(self.constants), outputs, carries, live=self.live)
        return Translation(recurrence, [(number, shape) for number, shape, _ in self.constants])

    def guard(self, node: Node) -> Node:
        """Zero in masked rows, and so is its adjoint, whatever NaNs the cell makes of those."""
        if not self.live or (node.op == "where" and node.args[0] is graph.spread(self.live, node.width)):
            return node
        return where(self.live, node, 0)

    def enter(self, entry: Entry) -> None:
        name, arguments = entry.name.removesuffix("_"), decode(entry.arguments)
        keywords = {_NUMPY_KEYWORDS.get(k, k): decode(value) for k, value in entry.keywords if k != "inplace"}
        given = [*arguments, *keywords.values()]
        slots = [value for value in given if isinstance(value, Slot)]
        if not entry.results:
            raise Unfusable(f"reads a tensor's values or flags in Python, with {name}")
        if name != entry.name and name not in DROPOUTS and slots and slots[0].number in self.shared:
            raise Unfusable(f"calls {entry.name} on its input, its state, or a tensor that has views")
        if not (name in (*ARITHMETIC, *LOGIC, *_CASTS, *REARRANGERS) or self.method_for(name)):
            raise Unfusable(f"calls {name}, which scan does not know")
        for result in entry.results:
            is_logic = result.dtype == torch.bool and (name not in ARITHMETIC or name == "mul")
            if not (result.dtype.is_floating_point or is_logic or self.is_count(name, result, given)):
                raise Unfusable(f"makes a tensor of {result.dtype}, with {name}")
            if self.batch not in result.shape or 0 in result.shape:
                raise Unfusable(f"loses the batch's axis, with {name}")
        try:
            placed = self.apply(name, entry.results[0], slots, arguments, keywords)
        except (TypeError, AttributeError, ValueError) as error:
            raise Unfusable(f"calls {name} with arguments that scan does not know") from error
        for result, (node, axis) in zip(entry.results, placed, strict=True):
            if result.shape[axis] != self.batch or node.width * self.batch != result.shape.numel():
                raise Unfusable(f"mixes the rows of the batch, with {name}")
            self.nodes[result.number], self.axes[result.number] = node, axis
        if name in _VIEWS or (name in _ITSELF_OR_A_COPY and slots[0].number in self.shared):
            self.shared |= {slot.number for slot in (slots[0], *entry.results)}

    def is_count(self, name: str, result: Slot, given: list[Any]) -> bool:
        """An integer such as 1 - (x > 0).long(), so small that a float holds it exactly."""

        def bound(value: Any) -> float:
            if isinstance(value, Slot):
                return 1 if value.dtype == torch.bool else self.bounds.get(value.number, math.inf)
            return abs(value) if isinstance(value, int) else 0

        if name not in _ON_COUNTS or (name not in _CASTS and result.dtype not in (torch.int32, torch.int64)):
            return False
        most = bound(given[0]) if name in _CASTS else math.prod(1 + bound(value) for value in given)
        self.bounds[result.number] = most
        return most <= (1 if result.dtype.itemsize < 4 else 2**24)

    def apply(
        self, name: str, result: Slot, slots: list[Slot], arguments: Any, keywords: Any
    ) -> list[Placed]:
        if function := ARITHMETIC.get(name) or LOGIC.get(name):
            axis = self.axis_in(next(slot for slot in slots if slot.varies), result.shape)

            def lane_wise(value: Any) -> Any:
                return self.broadcast(value, result.shape, axis) if isinstance(value, Slot) else value

            node = function(*map(lane_wise, arguments), **{k: lane_wise(v) for k, v in keywords.items()})
            if result.dtype == torch.bool and name == "masked_fill":  # it takes any number
                node = LOGIC["ne"](node, 0)
            elif result.dtype in (torch.int32, torch.int64):  # they have no -0
                node = where(node, node, 0)
            return [(node, axis)]
        if name in _CASTS:
            return [(self.cast(slots[0], result.dtype), self.axes[slots[0].number])]
        if name in REARRANGERS:
            return rearrange(name, arguments, keywords, self.batch, self.look_up)
        made = self.method_for(name)(*arguments, **keywords)
        return made if isinstance(made, list) else [(made, 0) if isinstance(made, Node) else made]

    def look_up(self, slot: Slot) -> Placed:
        axis = self.axes[slot.number]
        if slot.shape[axis : axis + 1] != (self.batch,):
            raise Unfusable("joins a tensor whose first axis is not the batch")
        return self.broadcast(slot, slot.shape, axis), axis

    def axis_in(self, slot: Slot, shape: Sequence[int]) -> int:
        """Where its batch lands when it is broadcast."""
        return self.axes[slot.number] + len(shape) - len(slot.shape)

    def method_for(self, name: str) -> Any:
        return getattr(self, f"call_{name.removeprefix('linalg_')}", None)

    def operand(self, slot: Slot, shape: tuple[int, ...], is_matrix: bool = False) -> int:
        if slot.dtype.is_complex:
            raise Unfusable("uses complex numbers")
        return self.constants.setdefault(
            (slot.number, shape, is_matrix), self.first_constant + len(self.constants)
        )

    def broadcast(self, slot: Slot, shape: Sequence[int], axis: int = 0) -> Node:
        own = (1,) * (len(shape) - len(slot.shape)) + tuple(slot.shape)
        if slot.varies:
            is_aligned = self.axis_in(slot, shape) == axis or own[axis] == self.batch == 1
        else:
            is_aligned = own[axis] == 1 or (own[axis] == self.batch and math.prod(own[:axis]) == 1)
        if not is_aligned:
            raise Unfusable("mixes the rows of the batch, by broadcasting or by returning them transposed")
        row, whole_row = without(own, axis), without(shape, axis)
        width = math.prod(row)
        if slot.varies:
            node = self.nodes[slot.number]
        else:
            size = (width,) if len(slot.shape) < len(shape) and own[axis] == 1 else (own[axis], width)
            node = self.guard(graph.given(self.operand(slot, size), width, False))
        if width in (1, math.prod(whole_row)):
            return graph.spread(node, math.prod(whole_row))
        return gather(node, numbering(row).expand(whole_row))

    def varying(self, slot: Slot) -> Node:
        if not slot.varies or self.axes[slot.number]:
            raise Unfusable("normalises or reduces a tensor whose first axis is not the batch")
        return self.nodes[slot.number]

    def cast(self, slot: Slot, dtype: torch.dtype) -> Node:
        node = self.nodes[slot.number]
        if dtype == torch.bool:
            return LOGIC["ne"](node, 0)
        if slot.dtype != torch.bool and dtype.itemsize < min(self.step.narrowest(), slot.dtype.itemsize):
            raise Unfusable(f"rounds to {dtype}")
        return node

    def multiply(self, node: Node, window: Window, transposed: bool, width: int, bias: Node | None) -> Node:
        """Of cat([x, h]), the part that needs no state gets a product of its own, which can be hoisted."""
        terms: list[Node] = []
        for _, run in groupby(node.args if node.op == "join" else [node], lambda part: part.reads_state):
            part = join(map(self.guard, run))
            terms.append(self.guard(graph.product(part, window, transposed, width, None if terms else bias)))
            along = "column" if transposed else "row"
            window = window._replace(**{along: getattr(window, along) + part.width})
        return reduce(add, terms)

    def contract(self, equation: str, operands: Sequence[Slot], bias: Slot | None = None) -> Placed:
        """`bias` is one row of each block's result."""
        *terms, result = products.spelled_out(equation, [slot.shape for slot in operands])
        (input, left), (weight, right) = sorted(
            zip(operands, terms, strict=True), key=lambda p: not p[0].varies
        )
        if weight.varies or not input.varies:
            raise Unfusable("multiplies by something other than a fixed matrix")
        given, fixed = dict(zip(left, input.shape, strict=True)), dict(zip(right, weight.shape, strict=True))
        batch = left[self.axes[input.number]]
        if len(given) + len(fixed) < len(left + right) or batch not in result or fixed.pop(batch, 1) != 1:
            raise Unfusable("mixes the rows of the batch in a product, or has a matrix for each")
        del given[batch]

        def multiply(node: Node, shape: tuple[int, int], row: int, transposed: bool, width: int) -> Node:
            window = Window(self.operand(weight, shape, True), shape, row)
            shift = bias and graph.given(self.operand(bias, (width,)), width, False)
            return self.multiply(node, window, transposed, width, shift)

        node = products.contract(self.nodes[input.number], given, fixed, result.replace(batch, ""), multiply)
        return node, result.index(batch)

    def affine(self, equation: str, input: Slot, matrix: Slot, bias: Slot | None, shape: Any) -> Placed:
        """`shape` is the result's."""
        is_row = bias and not bias.varies and len(matrix.shape) == 2 and bias.shape == (shape[-1],)
        is_row = is_row and input.varies and self.axes[input.number] < len(shape) - 1
        node, axis = self.contract(equation, (input, matrix), bias if is_row else None)
        return node if bias is None or is_row else node + self.broadcast(bias, shape, axis), axis

    def along(self, input: Slot, dim: Any, function: Callable[[Node], Node]) -> Node:
        """Applies `function` to each run that the axes `dim` span."""
        dims, count = [dim] if type(dim) is int else list(dim or [0]), len(input.shape)
        first = count - len(dims)
        if first < 1 or sorted(axis % count for axis in dims) != list(range(first, count)):
            raise Unfusable("mixes the rows of the batch, or reduces over other axes than the last")
        return rows.for_each_run(self.varying(input), math.prod(input.shape[first:]), function)

    def gain_and_shift(self, node: Node, input: Slot, weight: Slot | None, bias: Slot | None) -> Node:
        node = node if weight is None else node * self.broadcast(weight, input.shape)
        return node if bias is None else node + self.broadcast(bias, input.shape)
