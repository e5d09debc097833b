"""The layers through scan: for activations of their own, second derivatives and torch.func."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._export.onnx import is_onnx_export
from .._export.standard import why_no_kernels
from .._ops import axes
from .._ops.call import Call
from .._ops.checks import check_call
from .._ops.dtypes import reconcile_state, under_autocast
from .._ops.explicit import Weights
from .._ops.masking import padding_of, run_padded
from .._ops.ownership import with_copies, without_views
from .._ops.packed import as_tensor
from .._ops.schema import RECOMPUTE, RETURN_STATES, SINGLE_STEP
from .._ops.transforms import rules_apply
from ..reference import _USUAL, _Activations
from .loop import Loop, Tensors, run_in_python, run_loop

_FEWEST_STEPS = 4  # the reference is through with fewer before a step is taped or a Function applied
_STRETCH_COST = 2**23  # of one more run through scan, in multiply-adds


def on_copies(functions: dict[str, Any]) -> _Activations:
    """A user's activations may work in place."""
    return _Activations(**{name: lambda x, f=f: f(x.clone()) for name, f in functions.items()})


def run_with_activations(functions: dict[str, Any], call: Call) -> Sequence[Tensor]:
    """The engine of a module that has its own."""
    if is_onnx_export() and not call.flags & SINGLE_STEP:
        raise ValueError("a layer with its own activation or gate_activation cannot be exported to ONNX")
    call = reconcile_state(call._replace(weights=list(map(as_tensor, call.weights))))
    results = run_through_scan(with_copies(call), on_copies(functions))
    return without_views(results) if axes.is_unbatched(call) or axes.is_batch_first(call) else results


def run_through_scan(call: Call, activations: _Activations = _USUAL) -> Sequence[Tensor]:
    call = under_autocast(call)
    check_call(call)
    return axes.run_time_major(partial(run_stack, activations=activations), call)


def can_fuse(call: Call) -> bool:
    """Whether a call that is transformed, or differentiated twice, can leave the reference."""
    operands = call.operands()
    if not all(isinstance(t, Tensor | None) for t in operands) or call.input.dim() == 0:
        return False
    return rules_apply(operands) and not why_no_kernels(call.input.device)


def repays_fusing(call: Call) -> bool:
    """Whether it also gains by going through scan, or through an op for each of vmap's samples."""
    if call.flags & SINGLE_STEP or not can_fuse(call) or call.input.dim() < 2:
        return False
    steps = axes.steps_and_batch(call)[0] if call.batch_sizes is None else call.batch_sizes.numel()
    return steps >= _FEWEST_STEPS


def run_differentiably(call: Call) -> list[Tensor]:
    """A valid call, with derivatives of any order."""
    return axes.run_time_major(run_stack if repays_fusing(call) else reference._stack, call)


def run_stack(call: Call, activations: _Activations = _USUAL, first_row: int | Tensor = 0) -> list[Tensor]:
    """For a valid, time-major call. Zoneout draws for the rows from `first_row` on."""
    if call.batch_sizes is not None and not rules_apply([call.input]):
        return run_padded(partial(run_stack, activations=activations), call)
    direction = partial(_run_direction, activations, first_row)
    return reference._stack(call, direction, activations, partial(_run_packed, direction))


def step_of(call: Call, w: Weights, index: int, activations: _Activations) -> Callable[..., Tensors]:
    """One layer and direction as a Loop's step, whose inputs are a frame and any zoneout masks."""

    def step(inputs: Tensors, state: Any) -> Tensors:
        frame, *zoned = inputs
        return reference._advance(
            call, w, reference._affine(w, "ih", frame), state, index, zoned, activations
        )

    return step


def _run_direction(
    activations: _Activations,
    first_row: int | Tensor,
    call: Call,
    w: Weights,
    x: Tensor,
    state: Any,
    index: int,
    live: Tensor | None,
    first_time: int = 0,
) -> list[Any]:
    """Stands in for the reference's loop."""
    step, zoned = step_of(call, w, index, activations), []
    if call.zoneout_seeds is not None:
        times = torch.arange(first_time, first_time + x.shape[0], device=x.device)
        zoned = reference._zoned(call, index, times.view(-1, 1, 1), state, first_row)
    reverse, outputs = index % call.directions() == 1, len(state) if call.flags & RETURN_STATES else 1
    live = None if live is None else live.squeeze(-1)
    loop = Loop(step, [x, *zoned], state, reverse, live, call.reset, outputs, not call.flags & RECOMPUTE)
    run = run_in_python if x.shape[0] == 1 else run_loop  # a tape would run that step too
    histories, final = run(loop)
    return [final, histories]


def _run_packed(
    direction: Callable[..., list[Any]], call: Call, w: Weights, x: Tensor, state: Any, index: int, rows: Any
) -> list[Any]:
    """Stands in for the reference's packed loop. It pads each stretch of time to the rows that it needs."""
    stretches = _stretches(rows, w["weight_ih"].numel() + w["weight_hh"].numel())
    pieces = list(x.split([sum(rows[begin:end]) for begin, end, _ in stretches]))
    for number in range(len(pieces))[:: -1 if index % call.directions() else 1]:
        begin, end, batch = stretches[number]
        live, tokens = padding_of(torch.tensor(rows[begin:end], device="cpu"), batch)
        places = live.flatten().nonzero().squeeze(1).to(x.device)
        padded = pieces[number].index_select(0, tokens.flatten().to(x.device)).unflatten(0, live.shape)
        marks = None if rows[end - 1] == batch else live.unsqueeze(-1).to(x.device)
        final, (output,) = direction(call, w, padded, [part[:batch] for part in state], index, marks, begin)
        state = [torch.cat([new, old[batch:]]) for new, old in zip(final, state, strict=True)]
        pieces[number] = output.flatten(0, 1).index_select(0, places)
    return [state, [torch.cat(pieces)]]


def _stretches(rows: list[int], weights: int) -> list[tuple[int, int, int]]:
    """Each one's first time, its end, and its rows. Those fall by thirds, so that few shapes are compiled."""
    begins, batches = [0], [rows[0]]
    for t, alive in enumerate(rows):
        batch = batches[-1]
        while alive <= batch * 2 // 3:
            batch = batch * 2 // 3
        if (batches[-1] - batch) * (len(rows) - t) * weights >= _STRETCH_COST:
            begins.append(t)
            batches.append(batch)
    return list(zip(begins, [*begins[1:], len(rows)], batches, strict=True))
