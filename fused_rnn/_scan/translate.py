"""Turns a tape into a Recurrence."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from operator import add
from typing import Any, NamedTuple

import torch

from . import graph, rows
from .elementwise import ARITHMETIC, LOGIC
from .graph import Node, Recurrence, Unfusable, Window, columns, join, where
from .rearrange import REARRANGERS, gather, rearrange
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
    narrowest: int  # the bytes of the narrowest float that the cell is given, or that autocast uses


class Translation(NamedTuple):
    """The operands are the inputs, the states, the mask, the cuts, and then the constants."""

    recurrence: Recurrence
    constants: list[tuple[int, tuple[int, ...]]]  # each one's number on the tape, and the shape to give it


_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "bool")
_COPIES = {"cat", "concat", "concatenate", "stack", "hstack", "repeat", "tile", "flip", "roll", "clone"}
_SAME_MEMORY = {"contiguous", "pos", "positive", "detach", "data", "dropout", *_CASTS, *REARRANGERS} - _COPIES


def translate(step: Step) -> Translation:
    return _Translator(step).run()


def _width(shape: Sequence[int]) -> int:
    return math.prod(shape[1:])


class _Translator:
    def __init__(self, step: Step) -> None:
        self.step, self.batch = step, step.inputs[0].shape[0]
        mask_operand = len(step.inputs) + len(step.state)
        self.live = graph.given(mask_operand, 1, True) if step.has_mask else None
        self.cuts = graph.given(mask_operand + 1, 1, True) if step.has_cuts else None
        self.first_constant = mask_operand + 2
        self.constants: dict[tuple[int, tuple[int, ...], bool], int] = {}
        self.nodes: dict[int, Node] = {}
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
        results = [self.broadcast(slot, slot.shape) for slot in step.results]
        outputs = tuple(map(self.guard, results[: step.outputs]))
        if self.live:
            results = [where(self.live, new, old) for new, old in zip(results, entering, strict=True)]
        carries = tuple(zip(states, results, strict=True))
        recurrence = Recurrence(self.first_constant + len(self.constants), outputs, carries)
        return Translation(recurrence, [(number, shape) for number, shape, _ in self.constants])

    def guard(self, node: Node) -> Node:
        """Zero in masked rows, and so is its adjoint, whatever NaNs the cell makes of those."""
        if not self.live or (node.op == "where" and node.args[0] is graph.spread(self.live, node.width)):
            return node
        return where(self.live, node, 0)

    def enter(self, entry: Entry) -> None:
        name, arguments = entry.name.removesuffix("_"), decode(entry.arguments)
        keywords = {key: decode(value) for key, value in entry.keywords if key != "inplace"}
        if not entry.results:
            raise Unfusable(f"reads a tensor's values or flags in Python, with {name}")
        if name != entry.name and arguments[0].number in self.shared:
            raise Unfusable(f"calls {entry.name} on its input, its state, or a tensor that has views")
        result = entry.results[0]
        if not (result.dtype.is_floating_point or (result.dtype == torch.bool and name not in ARITHMETIC)):
            raise Unfusable(f"makes a tensor of {result.dtype}, with {name}")
        if not (name in (*ARITHMETIC, *LOGIC, *_CASTS, *REARRANGERS) or self.method_for(name)):
            raise Unfusable(f"calls {name}, which scan does not know")
        if any(not slot.shape or slot.shape[0] != self.batch or 0 in slot.shape for slot in entry.results):
            raise Unfusable(f"loses the batch as the first axis, with {name}")
        try:
            nodes = self.apply(name, entry, arguments, keywords)
        except (TypeError, AttributeError, ValueError) as error:
            raise Unfusable(f"calls {name} with arguments that scan does not know") from error
        self.nodes |= {slot.number: node for slot, node in zip(entry.results, nodes, strict=True)}
        if name in _SAME_MEMORY:
            sources = [value for value in (*arguments, *keywords.values()) if isinstance(value, Slot)]
            self.shared |= {slot.number for slot in (*sources[:1], *entry.results)}

    def apply(self, name: str, entry: Entry, arguments: Any, keywords: dict[str, Any]) -> list[Node]:
        result = entry.results[0]
        if function := ARITHMETIC.get(name) or LOGIC.get(name):

            def lane_wise(value: Any) -> Any:
                return self.broadcast(value, result.shape) if isinstance(value, Slot) else value

            return [function(*map(lane_wise, arguments), **{k: lane_wise(v) for k, v in keywords.items()})]
        if name in _CASTS:
            return [self.cast(arguments[0], result.dtype)]
        if name in REARRANGERS:
            return rearrange(name, arguments, keywords, entry.results, lambda s: self.broadcast(s, s.shape))
        return [self.method_for(name)(*arguments, **keywords)]

    def method_for(self, name: str) -> Any:
        return getattr(self, f"call_{name.removeprefix('linalg_')}", None)

    def operand(self, slot: Slot, shape: tuple[int, ...], is_matrix: bool = False) -> int:
        if slot.dtype.is_complex:
            raise Unfusable("uses complex numbers")
        return self.constants.setdefault(
            (slot.number, shape, is_matrix), self.first_constant + len(self.constants)
        )

    def broadcast(self, slot: Slot, shape: Sequence[int]) -> Node:
        own = (1,) * (len(shape) - len(slot.shape)) + tuple(slot.shape)
        if slot.varies and len(slot.shape) != len(shape):
            raise Unfusable("mixes the rows of the batch, by broadcasting")
        if own[0] not in (1, self.batch):
            raise Unfusable("joins a tensor whose first axis is not the batch")
        width = _width(own)
        if slot.varies:
            node = self.nodes[slot.number]
        else:
            rows_and_columns = (width,) if len(slot.shape) < len(shape) else (own[0], width)
            node = self.guard(graph.given(self.operand(slot, rows_and_columns), width, False))
        if width in (1, _width(shape)):
            return graph.spread(node, _width(shape))
        return gather(node, torch.arange(width, device="cpu").view(own[1:]).expand(*shape[1:]))

    def varying(self, slot: Slot) -> Node:
        if not slot.varies:
            raise Unfusable("multiplies by a matrix that changes from step to step, or from the left")
        return self.nodes[slot.number]

    def cast(self, slot: Slot, dtype: torch.dtype) -> Node:
        node = self.nodes[slot.number]
        if dtype == torch.bool:
            return LOGIC["ne"](node, 0)
        if slot.dtype != torch.bool and dtype.itemsize < min(self.step.narrowest, slot.dtype.itemsize):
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

    def affine(self, input: Slot, matrix: Slot, transposed: bool, bias: Slot | None = None) -> Node:
        node = self.varying(input)
        if matrix.varies or len(matrix.shape) != 2 or len(input.shape) < 2:
            raise Unfusable("multiplies by something other than a fixed matrix")
        window = Window(self.operand(matrix, tuple(matrix.shape), True), (matrix.shape[0], matrix.shape[1]))
        width = matrix.shape[0 if transposed else 1]
        is_row = bias is not None and not bias.varies and bias.shape == (width,)
        row = graph.given(self.operand(bias, (width,)), width, False) if bias and is_row else None
        each = partial(self.multiply, window=window, transposed=transposed, width=width, bias=row)
        node = rows.for_each_run(node, input.shape[-1], each)
        return node if bias is None or is_row else node + self.broadcast(bias, (*input.shape[:-1], width))

    def blocks(self, input: Slot, weight: Slot, transposed: bool) -> Node:
        """`weight` is (heads, out, in) if transposed, else (heads, in, out)."""
        node, (heads, height, breadth) = self.varying(input), weight.shape
        depth, width = (breadth, height) if transposed else (height, breadth)
        if weight.varies or node.width != heads * depth:
            raise Unfusable("multiplies by something other than fixed blocks")
        shape = (heads * height, breadth)
        windows = [Window(self.operand(weight, shape, True), shape, head * height) for head in range(heads)]
        parts = [columns(node, head * depth, depth) for head in range(heads)]
        return join(
            self.multiply(*pair, transposed, width, None) for pair in zip(parts, windows, strict=True)
        )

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

    # Each of these stands for the torch function of its name.

    def call_linear(self, input: Slot, weight: Slot, bias: Slot | None = None) -> Node:
        return self.affine(input, weight, True, bias)

    def call_matmul(self, input: Slot, other: Slot) -> Node:
        return self.affine(input, other, False)

    call_mm = call_matmul

    def call_addmm(self, input: Slot, mat1: Slot, mat2: Slot) -> Node:
        return self.affine(mat1, mat2, False, input)

    def call_block_linear(self, input: Slot, weight: Slot) -> Node:
        return self.blocks(input, weight, True)

    def call_einsum(self, equation: str, *operands: Any) -> Node:
        input, weight = operands[0] if len(operands) == 1 else operands
        left, right, result = equation.replace(" ", "").replace("->", ",").split(",")
        kept, summed, made = left[:-1], left[-1], result[-1]
        forms = {kept[1:] + made + summed: True, kept[1:] + summed + made: False}
        is_product = result == kept + made and len(set(left + made)) == len(left) + 1 and right in forms
        if (
            not is_product
            or len(left) not in (2, 3)
            or (len(left) == 3 and input.shape[1] != weight.shape[0])
        ):
            raise Unfusable(f"calls einsum with {equation!r}")
        if input.shape[-1] != weight.shape[right.index(summed)]:
            raise Unfusable("calls einsum with broadcasting")
        multiply: Any = self.affine if len(left) == 2 else self.blocks
        return multiply(input, weight, forms[right])

    def call_sum(self, input: Slot, dim: Any = None, keepdim: bool = False) -> Node:
        return self.along(input, dim, graph.total)

    def call_mean(self, input: Slot, dim: Any = None, keepdim: bool = False) -> Node:
        return self.along(input, dim, rows.mean)

    def call_var(
        self,
        input: Slot,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Node:
        correction = int(unbiased) if correction is None else correction
        return self.along(input, dim, partial(rows.variance, correction=correction))

    def call_std(self, *arguments: Any, **keywords: Any) -> Node:
        return rows.root(self.call_var(*arguments, **keywords))

    def call_vector_norm(self, x: Slot, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Node:
        return self.along(x, dim, partial(rows.length, order=ord))

    def call_norm(
        self, input: Slot, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any
    ) -> Node:
        if type(dim) is not int or any(unset.values()):
            raise Unfusable("takes a norm over several axes")
        return self.call_vector_norm(input, p, dim)

    def call_normalize(
        self, input: Slot, p: Any = 2, dim: int = 1, eps: float = 1e-12, out: None = None
    ) -> Node:
        return self.along(input, dim, lambda run: run / ARITHMETIC["clamp_min"](rows.length(run, p), eps))

    def call_softmax(self, input: Slot, dim: Any = None, _stacklevel: int = 3, dtype: None = None) -> Node:
        return self.along(input, dim, rows.softmax)

    def call_layer_norm(
        self, input: Slot, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Node:
        node = self.along(input, range(-len(normalized_shape), 0), partial(rows.standardized, eps=eps))
        return self.gain_and_shift(node, input, weight, bias)

    def call_rms_norm(self, input: Slot, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
        node = self.along(
            input, range(-len(normalized_shape), 0), partial(rows.scaled_by_mean_square, eps=eps)
        )
        return self.gain_and_shift(node, input, weight, None)

    def call_group_norm(
        self, input: Slot, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Node:
        _, width = input.shape
        node = rows.for_each_run(
            self.varying(input), width // num_groups, partial(rows.standardized, eps=eps)
        )
        return self.gain_and_shift(node, input, weight, bias)

    def call_prelu(self, input: Slot, weight: Slot) -> Node:
        node, (_, _) = self.varying(input), input.shape
        return where(node > 0, node, node * self.broadcast(weight, input.shape))

    def call_glu(self, input: Slot, dim: int = -1) -> Node:
        half = input.shape[-1] // 2
        return self.along(
            input, dim, lambda run: columns(run, 0, half) * ARITHMETIC["sigmoid"](columns(run, half, half))
        )
