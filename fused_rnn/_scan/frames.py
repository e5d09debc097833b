"""A Stream with activations of its own. Nothing in a snapshot changes, so one tape serves all its frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.call import Call
from .layers import on_copies, step_of
from .loop import Fused, Loop, Tensors, try_first_step, why_not_tried

_SELF_CONTAINED = ("torch", "fused_rnn")  # others' code may read a variable that changes


def fuse_layers(functions: dict[str, Any], call: Call) -> list[Fused] | None:
    """For a call that has a state. None where each frame must run the functions."""
    parts = [part for f in functions.values() for part in (f.modules() if isinstance(f, nn.Module) else [f])]
    if not all(map(_is_self_contained, parts)):
        return None
    layers, input = [], call.input
    for index, w in enumerate(call.named_weights()):
        step = step_of(call, w, index, on_copies(functions))
        loop = Loop(step, [input], [part[index] for part in call.state if part is not None])
        if why_not_tried(loop):
            return None
        with torch.random.fork_rng([]):
            (output, *_), fused = try_first_step(loop, None)
        if isinstance(fused, str) or fused.dtype is not input.dtype or _is_tied_to_rows(fused, loop):
            return None
        layers.append(fused)
        input = output.unsqueeze(0)
    return layers


def _is_tied_to_rows(fused: Fused, loop: Loop) -> bool:
    """By a constant such as zeros_like(x), which would not fit a frame with other `rows`."""
    first = len(loop.inputs) + len(loop.state) + 2  # after the mask and the resets
    return any(
        constant.dim() == 2 and len(constant) > 1 and index not in fused.kernel.program.matrices
        for index, constant in enumerate(fused.constants, first)
    )


def _is_self_contained(function: Any) -> bool:
    has_hooks = isinstance(function, nn.Module) and any(v for k, v in vars(function).items() if "hooks" in k)
    return str(getattr(function, "__module__", "")).partition(".")[0] in _SELF_CONTAINED and not has_hooks


def run_layers(layers: Sequence[Fused], input: Tensor, state: Tensors, rows: Any) -> Tensor:
    """`input` is (T, B, I). Advances those rows of the state, whose parts are (layers, rows, H)."""
    extent = input.shape[0], input.shape[1], False
    for index, (kernel, constants, _) in enumerate(layers):
        input, *after = kernel.run(
            [input, *(part[index, rows] for part in state), None, None, *constants], extent
        )
        for part, new in zip(state, after, strict=True):
            part[index, rows] = new
    return input
