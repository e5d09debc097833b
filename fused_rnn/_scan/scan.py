"""scan and block_linear."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .. import reference
from .._ops import axes
from .._ops.checks import check_length_shape
from .._ops.marks import Lengths, as_lengths, as_marks, check_marks, live_steps
from .loop import Loop, Tensors, run_loop
from .tape import DECOMPOSITIONS, PRIMITIVES

State = Tensor | tuple[Tensor, ...]
Cell = Callable[[Tensor, Any], Any]


def scan(
    cell: Cell,
    input: Tensor,
    state: State,
    *,
    reverse: bool = False,
    batch_first: bool = False,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Gives what `for x in input: state = cell(x, state)` gives, with every gradient, on fused kernels.

    Returns the first part of the state at every step, and the last state. A cell that cannot be fused runs as
    that loop, with a warning.

    Args:
        cell: a module or a function, in ordinary PyTorch.
        input: (T, B, I), or (B, T, I) with `batch_first`.
        state: a (B, H) tensor, or a tuple of them.
        reverse: go from each row's last step to its first. The output keeps the input's order.
        lengths, reset, mask: as for the layers.
    """
    loop = make_loop(cell, input, state, reverse, batch_first, lengths, reset, mask)
    (output,), last = run_loop(loop)
    return axes.from_time_major(output, False, batch_first), _shaped_like(state, last)


def make_loop(
    cell: Cell,
    input: Tensor,
    state: State,
    reverse: bool = False,
    batch_first: bool = False,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
) -> Loop:
    if not callable(cell):
        raise TypeError(f"cell must be a module or a function, got {type(cell).__name__}")
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    if input.dim() < 3:
        expected = "(B, T, I)" if batch_first else "(T, B, I)"
        raise ValueError(f"input must have shape {expected}, got {tuple(input.shape)}")
    reset, mask = as_marks(reset, "reset", input), as_marks(mask, "mask", input)
    check_marks(reset, "reset", input.shape[:2])
    check_marks(mask, "mask", input.shape[:2])
    reset, mask = (None if t is None else axes.to_time_major(t, False, batch_first) for t in (reset, mask))
    input = axes.to_time_major(input, False, batch_first)
    steps, batch = input.shape[:2]
    if steps == 0:
        raise ValueError("input must have at least one step")
    parts = _parts(state, "state")
    for part in parts:
        if part.dim() < 2 or part.shape[0] != batch:
            raise ValueError(f"each part of the state must have shape ({batch}, H), got {tuple(part.shape)}")
    lengths = as_lengths(lengths, input, steps)
    if lengths is not None:
        check_length_shape(lengths, batch)
    live = live_steps(lengths, mask, steps)
    return Loop(
        partial(_call_cell, cell, state),
        [input],
        parts,
        reverse,
        live,
        reset,
        unpack=partial(_next_state, state),
        cell=cell,
    )


def _parts(state: Any, name: str) -> Tensors:
    parts = state if isinstance(state, tuple | list) else (state,)
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, got {kinds or 'nothing'}")
    return parts


def _shaped_like(state: Any, parts: Tensors) -> Any:
    if isinstance(state, Tensor):
        return parts[0]
    return state._make(parts) if hasattr(state, "_make") else (list if type(state) is list else tuple)(parts)


def _call_cell(cell: Cell, like: Any, inputs: Tensors, state: Tensors) -> Any:
    try:
        return cell(inputs[0], _shaped_like(like, state))
    except (RuntimeError, ValueError) as error:
        if type(error) not in (RuntimeError, ValueError):
            raise
        shapes = f"an input of shape {tuple(inputs[0].shape)} and a state of {_describe(state)}"
        raise type(error)(f"the cell failed on {shapes}: {error}") from error


def _next_state(like: Any, result: Any, state: Tensors) -> Tensors:
    new = _parts(result, "the cell's result")
    if isinstance(result, Tensor) != isinstance(like, Tensor) or [t.shape for t in new] != [
        t.shape for t in state
    ]:
        raise ValueError(
            f"the cell must return its next state, shaped as it was given: it took {_describe(state)} "
            f"as a {type(like).__name__}, and returned {_describe(new)} as a {type(result).__name__}"
        )
    return new


def _describe(parts: Tensors) -> str:
    return " and ".join(str(tuple(part.shape)) for part in parts)


def block_linear(input: Tensor, weight: Tensor) -> Tensor:
    """The product with a block-diagonal matrix, which inside `scan` costs only its blocks.

    `input` is (B, heads * in), `weight` is (heads, out, in), and the result is (B, heads, out).
    """
    if has_torch_function((input, weight)):
        return handle_torch_function(block_linear, (input, weight), input, weight)
    if weight.dim() != 3 or input.dim() != 2 or input.shape[1] != weight.shape[0] * weight.shape[2]:
        raise ValueError(
            "block_linear takes an input of shape (B, heads * in) and a weight of shape (heads, out, in), "
            f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    return torch.einsum("bhi,hoi->bho", input.unflatten(1, weight.shape[::2]), weight)


def _torch_s_cell(
    name: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    weights = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    new = reference._step(name, weights, input, list(_parts(hx, "hx")))
    return new[0] if isinstance(hx, Tensor) else tuple(new)


PRIMITIVES.add(block_linear)
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    DECOMPOSITIONS[getattr(torch, f"{_name}_cell")] = partial(_torch_s_cell, _name)
