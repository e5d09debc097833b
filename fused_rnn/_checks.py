"""Errors with torch.nn's types and wording.

The ops check their arguments themselves, so an eager call comes here only once it has been refused. The
paths that never reach the ops' kernels (the reference, fake tensors, ONNX) come here first.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _modes, _schema
from ._schema import Call

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_rate(name: str, rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], got {rate!r}")
    return float(rate)


def check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")
    return bool(value)


def check_combination(cell: int, flags: int) -> None:
    if cell == _schema.GRU_RESET_BEFORE and flags & _schema.LAYER_NORM:
        raise ValueError("layer_norm cannot be combined with reset_after=False")


def split_pair(hx: Any) -> tuple[Tensor, Tensor]:
    if len(hx) != 2:
        raise RuntimeError(f"lstm expects two hidden states, (h, c), got {len(hx)}")
    h, c = hx
    if h is None or c is None:
        raise TypeError("an LSTM's state must be two tensors, (h, c), or None as a whole")
    return h, c


def check_state_dims(h0: Tensor, c0: Tensor | None, dims: int) -> None:
    """`dims` is the input's: 3 when batched, else 2."""
    if h0.dim() == dims and (c0 is None or c0.dim() == dims):
        return
    prefix = "For batched 3-D input" if dims == 3 else "For unbatched 2-D input"
    if c0 is None:
        raise RuntimeError(f"{prefix}, hx should also be {dims}-D but got {h0.dim()}-D tensor")
    raise RuntimeError(
        f"{prefix}, hx and cx should also be {dims}-D but got ({h0.dim()}-D, {c0.dim()}-D) tensors"
    )


def check_cell_dims(cell: int, input: Tensor, h0: Tensor | None, c0: Tensor | None) -> None:
    names = ("input", "hx[0]", "hx[1]") if cell == _schema.LSTM else ("input", "hidden", "")
    for name, tensor in zip(names, (input, h0, c0), strict=True):
        if tensor is not None and tensor.dim() not in (1, 2):
            raise ValueError(
                f"{_schema.FAMILY[cell]}Cell: Expected {name} to be 1D or 2D, got {tensor.dim()}D instead"
            )


def settle_dtypes(call: Call) -> Call:
    """Applies autocast. Outside it torch.nn refuses a state of another dtype, which the ops would take."""
    dtype = _modes.autocast_dtype(call.input)
    if dtype is not None:
        input, *weights = _modes.autocast([call.input, *call.weights], dtype)
        return call._replace(input=input, weights=weights)
    for state in (call.h0, call.c0):
        if state is not None and state.dtype != call.input.dtype:
            check_call(call)
            raise RuntimeError(
                f"Input and hidden tensors must have the same dtype, found input tensor with "
                f"{call.input.dtype} and hidden tensor with {state.dtype}"
            )
    return call


def check_length_range(lengths: Tensor, steps: int) -> None:
    outside = lengths[(lengths < 0) | (lengths > steps)]
    if outside.numel():
        raise ValueError(f"lengths must lie between 0 and the input's {steps} steps, got {int(outside[0])}")


def check_call(call: Call) -> None:
    """Shapes, dtypes and devices; and values, where they can be read without waiting for a device."""
    if call.flags & _schema.SINGLE_STEP:
        check_cell_dims(call.cell, call.input, call.h0, call.c0)
    _check_dtypes_and_devices(call)
    _check_weights(call)
    if call.flags & _schema.SINGLE_STEP:
        _check_step(call)
    else:
        _check_sequence(call)


def check_ahead(call: Call) -> None:
    """For a state that is about to be sliced or reordered, before any engine has seen it."""
    if call.h0 is not None and not _modes.is_jit_tracing():
        (_check_sequence if _modes.any_autocast() else check_call)(call)


def _surely(condition: Any) -> bool:
    """False for a condition on sizes that depend on data which is not there yet."""
    if isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # imports SymPy

        return guard_or_false(condition)
    return condition


def _differs(shape: Sequence[int], expected: Sequence[int]) -> bool:
    return len(shape) != len(expected) or any(_surely(a != b) for a, b in zip(shape, expected, strict=True))


def _named_weights(call: Call) -> list[tuple[str, Tensor]]:
    names = _schema.weight_names(call.cell, call.flags, call.layers())
    if not names or len(names) != len(call.weights):
        raise RuntimeError(f"{len(call.weights)} weights do not make up whole layers")
    return list(zip(names, call.weights, strict=True))


def _check_dtypes_and_devices(call: Call) -> None:
    input, weights = call.input, _named_weights(call)
    states = [("hx", state) for state in (call.h0, call.c0) if state is not None]
    for name, operand in weights + states:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
    dtype = call.weights[0].dtype
    if input.dtype != dtype:
        if call.flags & _schema.SINGLE_STEP:
            raise RuntimeError(
                f"input and weights must have the same dtype, but got {input.dtype} and {dtype}"
            )
        raise ValueError(
            f"RNN input dtype ({input.dtype}) does not match weight dtype ({dtype}). "
            f"Convert input: input.to({dtype}), or convert model: model.to({input.dtype})"
        )
    if dtype not in _DTYPES:
        raise RuntimeError(f"dtype {dtype} is not supported: use float32, float64, bfloat16 or float16")
    for name, weight in weights:
        if weight.dtype != dtype:
            raise RuntimeError(
                f"weights must have the same dtype, but {name} has {weight.dtype}, not {dtype}"
            )
    for kind, tensors in (("parameter", call.weights), ("hidden", (call.h0, call.c0))):
        for tensor in tensors:
            if tensor is not None and tensor.device != input.device:
                raise RuntimeError(
                    f"Input and {kind} tensors are not at the same device, found input tensor at "
                    f"{input.device} and {kind} tensor at {tensor.device}"
                )


def _check_weights(call: Call) -> None:
    weights = _named_weights(call)
    for name, weight in weights[:2]:
        if weight.dim() != 2:
            raise RuntimeError(f"{name} must be a matrix, got shape {tuple(weight.shape)}")
    # weight_ih sets the sizes of the input and the gates; weight_hh sets only a projection's.
    gates, input_size = call.weights[0].shape
    hidden_size = gates // _schema.GATES[call.cell]
    if _surely(gates % _schema.GATES[call.cell] != 0):
        raise RuntimeError(
            f"{weights[0][0]} has {gates} rows, which do not make up "
            f"the {_schema.FAMILY[call.cell]}'s {_schema.GATES[call.cell]} gates"
        )
    output_size = call.output_size() if call.flags & _schema.PROJECTION else hidden_size
    shapes: list[tuple[int, ...]] = []
    for layer in range(call.layers()):
        width = call.directions() * output_size if layer else input_size
        direction = _schema.weight_shapes(call.cell, call.flags, width, hidden_size, output_size)
        shapes += list(direction.values()) * call.directions()
    for (name, weight), shape in zip(weights, shapes, strict=True):
        if _differs(weight.shape, shape):
            raise RuntimeError(
                f"{name} has shape {tuple(weight.shape)}, expected {shape} "
                f"to go with {weights[0][0]} of shape {(gates, input_size)}"
            )


def _check_step(call: Call) -> None:
    batch, width = call.input.shape
    input_size, hidden_size = call.weights[0].shape[1], call.hidden_size()
    if _surely(width != input_size):
        raise RuntimeError(f"input has inconsistent input_size: got {width} expected {input_size}")
    for index, state in enumerate((call.h0, call.c0)):
        if state is None:
            continue
        if state.dim() != 2:
            raise RuntimeError(f"For batched 2-D input, hidden{index} should also be 2-D but got 1-D tensor")
        if _surely(state.shape[0] != batch):
            raise RuntimeError(
                f"Input batch size {batch} doesn't match hidden{index} batch size {state.shape[0]}"
            )
        if _surely(state.shape[1] != hidden_size):
            raise RuntimeError(
                f"hidden{index} has inconsistent hidden_size: got {state.shape[1]}, expected {hidden_size}"
            )


def _check_sequence(call: Call) -> None:
    input, batch_sizes = call.input, call.batch_sizes
    dims = 3 if batch_sizes is None else 2
    if input.dim() != dims:
        raise RuntimeError(f"input must have {dims} dimensions, got {input.dim()}")
    if call.h0 is not None and batch_sizes is None:
        check_state_dims(call.h0, call.c0, 3)
    if _surely(input.shape[-1] != call.weights[0].shape[1]):
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. "
            f"Expected {call.weights[0].shape[1]}, got {input.shape[-1]}"
        )
    steps = input.shape[0] if batch_sizes is None else batch_sizes.numel()
    if _surely(steps == 0):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if batch_sizes is not None:
        if _modes.is_plain(batch_sizes):
            _check_batch_sizes(batch_sizes, input.shape[0])
            _check_states(call, int(batch_sizes[0]))
        return
    batch = input.shape[1]
    _check_states(call, batch)
    if call.reset is not None and _differs(call.reset.shape, (steps, batch)):
        # Not as shapes: batch_first and unbatched input have changed them since the user's call.
        shape = call.reset.shape
        got = f"{shape[0]} steps and {shape[1]} rows" if len(shape) == 2 else "another number of axes"
        raise ValueError(
            f"reset must have the input's shape less its last axis: {steps} steps and {batch} rows; got {got}"
        )
    if call.lengths is not None:
        if _differs(call.lengths.shape, (batch,)):
            raise ValueError(f"lengths must have shape {(batch,)}, got {tuple(call.lengths.shape)}")
        if _modes.is_plain(call.lengths) and call.lengths.is_cpu:
            check_length_range(call.lengths, steps)


def _check_batch_sizes(batch_sizes: Tensor, tokens: int) -> None:
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64:
        raise RuntimeError("batch_sizes must be a 1-D int64 tensor")
    sizes = batch_sizes.tolist()
    if sizes != sorted(sizes, reverse=True) or sizes[-1] < 1:
        raise RuntimeError("batch_sizes must be positive and must not increase")
    if sum(sizes) != tokens:
        raise RuntimeError(f"batch_sizes sums to {sum(sizes)}, but the packed data has {tokens} rows")


def _check_states(call: Call, batch: int) -> None:
    names = ("hidden[0]", "hidden[1]") if call.cell == _schema.LSTM else ("hidden", "")
    widths = (call.output_size(), call.hidden_size())
    for name, state, width in zip(names, (call.h0, call.c0), widths, strict=True):
        expected = (call.layers() * call.directions(), batch, width)
        if state is not None and _differs(state.shape, expected):
            raise RuntimeError(f"Expected {name} size {expected}, got {list(state.shape)}")
