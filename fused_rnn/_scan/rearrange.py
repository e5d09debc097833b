"""Views, slices and joins. Each is applied to tensors of element numbers, to see where the elements go."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from .graph import Node, Unfusable, columns, join, spread
from .tape import Slot

_MOST_RUNS = 256
_METHODS = (
    "chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split unbind narrow select view view_as"
)
_METHODS += (
    " reshape reshape_as flatten unflatten squeeze unsqueeze transpose swapaxes permute movedim expand"
)
_METHODS += " expand_as repeat repeat_interleave tile flip roll"
REARRANGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(torch, name) for name in ("cat", "concat", "concatenate", "stack", "hstack", "split")},
    "getitem": getitem,
}


def rearrange(
    name: str,
    arguments: Any,
    keywords: dict[str, Any],
    results: Sequence[Slot],
    node_of: Callable[[Slot], Node],
) -> list[Node]:
    sources: list[Node] = []
    stride = 1 << 32  # between the numbers of two rows

    def numbered(value: Any, is_data: bool) -> Any:
        if isinstance(value, Slot):
            if not is_data:
                if not name.endswith("_as"):
                    raise Unfusable(f"indexes by a tensor, with {name}")
                return torch.empty(value.shape, device="cpu")
            first = sum(source.width for source in sources)
            sources.append(node_of(value))
            within = torch.arange(first, first + sources[-1].width, device="cpu")
            return (stride * torch.arange(value.shape[0], device="cpu").unsqueeze(1) + within).view(
                value.shape
            )
        return (
            type(value)(numbered(item, is_data) for item in value)
            if isinstance(value, tuple | list)
            else value
        )

    if any(isinstance(value, torch.dtype) for value in (*arguments, *keywords.values())):
        raise Unfusable("views a tensor as another dtype")
    moved = REARRANGERS[name](
        *(numbered(value, index == 0) for index, value in enumerate(arguments)),
        **{key: numbered(value, key == "tensors") for key, value in keywords.items()},
    )
    nodes = []
    for numbers, result in zip([moved] if isinstance(moved, Tensor) else moved, results, strict=True):
        within = numbers.reshape(len(numbers), -1) - stride * torch.arange(
            len(numbers), device="cpu"
        ).unsqueeze(1)
        if numbers.shape != result.shape or not torch.equal(within, within[:1].expand_as(within) % stride):
            raise Unfusable(f"mixes the rows of the batch, with {name}")
        nodes.append(gather(join(sources), within[0]))
    return nodes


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
