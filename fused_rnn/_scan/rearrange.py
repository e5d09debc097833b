"""Views, slices and joins. Each is applied to tensors of element numbers, to see where the elements go."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor

from .graph import Node, Unfusable, columns, join, spread
from .tape import Slot

_MOST_RUNS = 256
_STRIDE = 1 << 32  # between the numbers of two rows
_METHODS = """chunk split split_with_sizes tensor_split hsplit unsafe_chunk unsafe_split unbind narrow select
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose swapaxes permute movedim
    swapdims moveaxis expand expand_as broadcast_to repeat repeat_interleave tile flip fliplr roll"""
JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")
REARRANGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(torch, name) for name in (*JOINS, "split", "atleast_2d")},
    **{name: attrgetter(name) for name in ("T", "mT")},
    "getitem": getitem,
}


def numbering(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(tuple(shape))


def without(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def rearrange(
    name: str,
    arguments: Any,
    keywords: dict[str, Any],
    batch: int,
    look_up: Callable[[Slot], tuple[Node, int]],
) -> list[tuple[Node, int]]:
    """Each node comes with the axis at which its tensor has the batch."""
    sources: list[Node] = []
    rows = _STRIDE * numbering([batch]).unsqueeze(1)

    def numbered(value: Any, is_data: bool) -> Any:
        if isinstance(value, tuple | list) and not isinstance(value, Slot):
            return type(value)(numbered(item, is_data) for item in value)
        if not isinstance(value, Slot):
            return value
        if not is_data:
            if not name.endswith("_as"):
                raise Unfusable(f"indexes by a tensor, with {name}")
            return torch.empty(value.shape, device="cpu")
        node, axis = look_up(value)
        numbers = rows + sum(source.width for source in sources) + numbering([node.width])
        sources.append(node)
        return numbers.view(batch, *without(value.shape, axis)).movedim(0, axis).contiguous()

    def placed(numbers: Tensor) -> tuple[Node, int]:
        for axis in (axis for axis, size in enumerate(numbers.shape) if size == batch):
            within = numbers.movedim(axis, 0).reshape(batch, -1) - rows
            if torch.equal(within, within[:1].expand_as(within) % _STRIDE):
                return gather(join(sources), within[0]), axis
        raise Unfusable(f"mixes the rows of the batch, with {name}")

    if any(isinstance(value, torch.dtype) for value in (*arguments, *keywords.values())):
        raise Unfusable("views a tensor as another dtype")
    data, *others = arguments or [keywords.pop("tensors" if "tensors" in keywords else "input", None)]
    moved = REARRANGERS[name](
        numbered(data, True),
        *numbered(others, False),
        **{key: numbered(value, False) for key, value in keywords.items()},
    )
    return [placed(numbers) for numbers in ([moved] if isinstance(moved, Tensor) else moved)]


def gather(node: Node, indices: Tensor) -> Node:
    """Those of its columns, as runs that count up or repeat."""
    runs: list[list[int]] = []  # first, count, and a step of 0 or 1
    for index in indices.flatten().tolist():
        first, count, step = runs[-1] if runs else (-2, 1, 1)
        step = index - first if count == 1 else step
        if step in (0, 1) and index == first + count * step:
            runs[-1] = [first, count + 1, step]
        else:
            runs.append([index, 1, 1])
    if len(runs) > _MOST_RUNS:
        raise Unfusable(f"shuffles its units into {len(runs)} pieces")
    return join(spread(columns(node, first, count if step else 1), count) for first, count, step in runs)
