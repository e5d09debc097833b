"""The layers through scan: for activations that the built-in cells lack, and for second derivatives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._export.onnx import is_onnx_export
from .._ops import axes
from .._ops.call import Call
from .._ops.checks import check_call
from .._ops.dtypes import reconcile_state, under_autocast
from .._ops.explicit import Weights
from .._ops.masking import run_padded
from .._ops.packed import as_tensor
from .._ops.schema import RETURN_STATES, SINGLE_STEP
from ..reference import _USUAL, _Activations
from .loop import Loop, Tensors, run_in_python, run_loop


def run_with_activations(functions: dict[str, Any], call: Call) -> Sequence[Tensor]:
    """The engine of a module that has its own. They get copies, since they may work in place."""
    functions = {name: lambda x, f=f: f(x.clone()) for name, f in functions.items()}
    if is_onnx_export() and not call.flags & SINGLE_STEP:
        raise ValueError("a layer with its own activation or gate_activation cannot be exported to ONNX")
    call = under_autocast(reconcile_state(call._replace(weights=list(map(as_tensor, call.weights)))))
    check_call(call)
    return axes.run_time_major(partial(run_stack, activations=_Activations(**functions)), call)


def run_stack(call: Call, activations: _Activations = _USUAL) -> list[Tensor]:
    """For a valid, time-major call."""
    if call.batch_sizes is not None:
        return run_padded(partial(run_stack, activations=activations), call)
    return reference._stack(call, partial(_run_direction, activations), activations)


def _run_direction(
    activations: _Activations, call: Call, w: Weights, x: Tensor, state: Any, index: int, live: Tensor | None
) -> list[Any]:
    """Stands in for the reference's loop."""

    def step(inputs: Tensors, state: Any) -> Tensors:
        frame, *zoned = inputs
        return reference._advance(
            call, w, reference._affine(w, "ih", frame), state, index, zoned, activations
        )

    zoned = []
    if call.zoneout_seeds is not None:
        zoned = reference._zoned(call, index, torch.arange(x.shape[0], device=x.device).view(-1, 1, 1), state)
    reverse, outputs = index % call.directions() == 1, len(state) if call.flags & RETURN_STATES else 1
    live = None if live is None else live.squeeze(-1)
    loop = Loop(step, [x, *zoned], state, reverse, live, call.reset, outputs)
    histories, final = (
        run_in_python(loop) if x.shape[0] == 1 else run_loop(loop)
    )  # a tape would run that step too
    return [final, histories]
