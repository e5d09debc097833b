"""A call as ONNX's nodes or torch's own RNN ops, or as the reference where those cannot express it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _cuda_backend, _torch, reference
from .._ops import axes
from .._ops.call import Call, in_slots
from .._ops.checks import autocast_dtype, check_call
from .._ops.dtypes import under_autocast
from .._ops.masking import run_compacted, run_padded
from .._ops.options import options_in
from .._ops.schema import BIAS, CELLS, PROJECTION, SINGLE_STEP
from . import onnx

TORCH_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # the names of torch's ops too
_warned: set[str] = set()


@_torch.constant_when_compiled
def why_no_kernels(device: torch.device) -> str:
    """Empty where there are kernels, or nothing to compute."""
    if device.type in ("cpu", "meta"):
        return ""
    return (
        _cuda_backend.why_unusable(device)
        if device.type == "cuda"
        else "it has them only for the CPU and NVIDIA's GPUs"
    )


@_torch.constant_when_compiled
def _warn_once(device: torch.device) -> None:
    if (reason := why_no_kernels(device)) and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"fused_rnn runs on {device} without its kernels: {reason}. Layers use torch's own ops there, "
            "and a slow loop for the options that torch.nn lacks.",
            stacklevel=2,
        )


def run_standard_operators(call: Call) -> Sequence[Tensor]:
    _warn_once(call.input.device)
    call = under_autocast(call)
    check_call(call)
    return axes.run_time_major(_choose_and_run, call)


def _choose_and_run(call: Call) -> Sequence[Tensor]:
    name, is_step = CELLS[call.cell].name, call.flags & SINGLE_STEP
    torch_has_it = name in TORCH_CELLS and not options_in(call)
    if onnx.is_onnx_export():
        # The legacy exporter turns torch's op into a node itself, and only then takes packed input.
        if not (torch.jit.is_tracing() and torch_has_it) or call.flags & PROJECTION:
            return onnx.run_stack(call)
        torch_has_it = not is_step
    if torch.jit.is_tracing() and name in TORCH_CELLS and options_in(call) == ["lengths"]:
        return run_compacted(_run_packed, call)
    if not torch_has_it:
        is_padded = call.batch_sizes is not None and torch.jit.is_tracing()
        return run_padded(reference._stack, call) if is_padded else reference._stack(call)

    if autocast_dtype(call.input) is not None:
        call = call.map_state(lambda part: part.to(call.input.dtype))
    input, count = call.input, call.layers() * call.directions()
    leading = (
        [input.size(0)]
        if is_step
        else [count, input.size(1) if call.batch_sizes is None else call.batch_sizes[0]]
    )
    with _torch.jit_tracing_paused():
        widths = call.state_widths()
    zeros: Any = input.new_zeros
    state = [
        zeros(*leading, width) if part is None else part
        for part, width in zip(in_slots(call.state), widths, strict=False)
    ]
    if is_step:
        results = getattr(torch, f"{name}_cell")(input, state if len(state) > 1 else state[0], *call.weights)
        return results if len(state) > 1 else [results]
    # Dropout between layers has been dealt with. cuDNN allows a backward pass only with train=True, and then
    # keeps every gate.
    train = torch.is_grad_enabled() or not _torch.is_eager()
    settings = bool(call.flags & BIAS), call.layers(), 0.0, train, call.directions() == 2
    return torch_op(
        name.upper(), input, call.batch_sizes, state[0], state[-1], list(call.weights), *settings
    )[: 1 + len(state)]


def _run_packed(call: Call) -> list[Tensor]:
    """`lengths` as torch's packed op, so that a trace serves any length and batch."""
    assert call.lengths is not None
    input = call.input
    lengths, order = call.lengths.sort(descending=True, stable=True)
    times = torch.arange(input.size(0), device=input.device).unsqueeze(1)
    # The op takes no empty row, so such a row runs one step, on zeros, whose results are dropped.
    live, has_steps = times < lengths.clamp(min=1), (call.lengths > 0).unsqueeze(1)  # (T, B), (B, 1)
    rows = live.sum(1)
    packed = call.map_state(lambda part: part.index_select(1, order))._replace(
        input=torch.where(has_steps, input, 0).index_select(1, order)[live],
        batch_sizes=rows[rows > 0].cpu(),
        lengths=None,
    )
    tokens, *finals = _choose_and_run(packed)
    output = tokens.new_zeros(input.size(0), input.size(1), tokens.size(1)).index_put((live,), tokens)
    inverse, kept = order.argsort(), (None, *in_slots(call.state))
    return [
        torch.where(
            has_steps, result.index_select(1, inverse), 0 if initial is None else initial.to(result.dtype)
        )
        for result, initial in zip((output, *finals), kept, strict=False)
    ]


def torch_op(
    mode: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Time-major; only an LSTM uses `c`. Written out, since TorchScript has no function values."""
    if batch_sizes is None:
        if mode == "LSTM":
            output, h, c = torch.lstm(input, (h, c), weights, bias, layers, dropout, train, both, False)
        elif mode == "GRU":
            output, h = torch.gru(input, h, weights, bias, layers, dropout, train, both, False)
        elif mode == "RNN_TANH":
            output, h = torch.rnn_tanh(input, h, weights, bias, layers, dropout, train, both, False)
        else:
            output, h = torch.rnn_relu(input, h, weights, bias, layers, dropout, train, both, False)
    elif mode == "LSTM":
        output, h, c = torch.lstm(input, batch_sizes, (h, c), weights, bias, layers, dropout, train, both)
    elif mode == "GRU":
        output, h = torch.gru(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    elif mode == "RNN_TANH":
        output, h = torch.rnn_tanh(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    else:
        output, h = torch.rnn_relu(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    return output, h, c
