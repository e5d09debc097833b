"""Errors with torch.nn's types and wording.

The extension checks its arguments itself, so an eager call comes here only once it has been refused. The
routes that never reach it (the reference, fake tensors, standard operators) come here first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import _torch
from .._native import _C, DTYPES
from . import axes, schema
from .call import Call
from .options import check_combination
from .packed import PackedWeight
from .schema import CELLS, SINGLE_STEP


def holds_values(tensor: Tensor) -> bool:
    """An ordinary tensor in an eager call, not one that stands in for it in a trace or a transform."""
    return _torch.is_eager() and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def is_recorded() -> bool:
    """Something traces, exports or transforms the call, and would miss what the kernels do outside an op."""
    if torch.jit.is_tracing() or _torch.is_transformed() or torch.compiler.is_exporting():
        return True
    is_faked = type(torch.empty(0)).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_faked or _torch.is_making_graph()


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on the input's device, if it is on there."""
    device = "cpu" if input.is_cpu else input.device.type
    is_on = (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def check_storage(tensor: Tensor, name: str = "a tensor") -> Tensor:
    """torch's own ops crash on a view into freed memory, so this comes before they read a user's tensor."""
    if not is_compiling() and _C.overruns_storage(tensor):
        raise RuntimeError(f"{name} does not lie inside its storage, which has been freed or shrunk")
    return tensor


def have_storage(tensors: Sequence[Tensor | None]) -> bool:
    """Batched gradients have none."""
    try:
        for tensor in tensors:
            if tensor is not None:
                tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


def check_length_shape(lengths: Tensor, batch: int) -> None:
    if _differs(lengths.shape, (batch,)):
        raise ValueError(f"lengths must have shape {(batch,)}, got {tuple(lengths.shape)}")


def check_length_range(lengths: Tensor, steps: int) -> None:
    outside = lengths[(lengths < 0) | (lengths > steps)]
    if outside.numel():
        raise ValueError(f"lengths must lie between 0 and the input's {steps} steps, got {int(outside[0])}")


def check_call(call: Call) -> None:
    """Shapes, dtypes and devices; and values, where they can be read without waiting for a device."""
    if torch.jit.is_tracing():
        return  # each comparison of sizes would warn
    check_combination(call.cell, call.flags)
    weights = _named_weights(call)
    states = [("hx", part) for part in call.state if part is not None]
    for name, operand in [("input", call.input), *weights, *states]:
        if isinstance(operand, PackedWeight) and isinstance(call.weights[0], PackedWeight):
            continue
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
        check_storage(operand, name)
    check_axes(call)
    _check_dtypes_and_devices(call, weights)
    _check_weights(call, weights)
    (_check_step if call.flags & SINGLE_STEP else _check_sequence)(axes.time_major(call))


def check_axes(call: Call) -> None:
    dims, family = call.input.dim(), CELLS[call.cell].family
    state_dims = [part.dim() for part in call.state if part is not None]
    if call.batch_sizes is not None:
        if dims != 2:
            raise RuntimeError(f"input must have 2 dimensions, got {dims}")
    elif call.flags & SINGLE_STEP:
        names = ["hidden"] if len(state_dims) == 1 else [f"hx[{index}]" for index in range(len(state_dims))]
        for name, found in zip(["input", *names], [dims, *state_dims], strict=True):
            if found not in (1, 2):
                raise ValueError(f"{family}Cell: Expected {name} to be 1D or 2D, got {found}D instead")
    elif dims not in (2, 3):
        got = f"{dims}D tensor" if family == "RNN" else f"{dims}D"
        raise ValueError(f"{family}: Expected input to be 2D or 3D, got {got} instead")
    if call.batch_sizes is None and any(found != dims for found in state_dims):
        prefix = f"For {'unbatched' if axes.is_unbatched(call) else 'batched'} {dims}-D input"
        got = ", ".join(f"{found}-D" for found in state_dims)
        names, got = (["hx"], f"{got} tensor") if len(state_dims) == 1 else (["hx", "cx"], f"({got}) tensors")
        raise RuntimeError(f"{prefix}, {' and '.join(names)} should also be {dims}-D but got {got}")


def _surely(condition: Any) -> bool:
    """False for a condition on sizes that depend on data which is not there yet."""
    if isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # imports SymPy

        return guard_or_false(condition)
    return condition


def _differs(shape: Sequence[int], expected: Sequence[int]) -> bool:
    return len(shape) != len(expected) or any(_surely(a != b) for a, b in zip(shape, expected, strict=True))


def _named_weights(call: Call) -> list[tuple[str, Tensor]]:
    names = schema.weight_names(call.cell, call.flags, call.layers())
    if not names or len(names) != len(call.weights):
        raise RuntimeError(f"{len(call.weights)} weights do not make up whole layers")
    return list(zip(names, call.weights, strict=True))


def _check_dtypes_and_devices(call: Call, weights: list[tuple[str, Tensor]]) -> None:
    input, dtype = call.input, call.weights[0].dtype
    will_be_cast = (
        autocast_dtype(input) is not None
        and input.dtype in DTYPES
        and torch.float64 not in (dtype, input.dtype)
    )
    if input.dtype != dtype and not will_be_cast:
        if call.flags & SINGLE_STEP:
            raise RuntimeError(
                f"input and weights must have the same dtype, but got {input.dtype} and {dtype}"
            )
        raise ValueError(
            f"RNN input dtype ({input.dtype}) does not match weight dtype ({dtype}). "
            f"Convert input: input.to({dtype}), or convert model: model.to({input.dtype})"
        )
    if dtype not in DTYPES:
        raise RuntimeError(f"dtype {dtype} is not supported: use float32, float64, bfloat16 or float16")
    for name, weight in weights:
        if weight.dtype != dtype and not will_be_cast:
            raise RuntimeError(
                f"weights must have the same dtype, but {name} has {weight.dtype}, not {dtype}"
            )
    for kind, tensors in (("parameter", call.weights), ("hidden", call.state)):
        for tensor in tensors:
            if tensor is not None and tensor.device != input.device:
                raise RuntimeError(
                    f"Input and {kind} tensors are not at the same device, found input tensor at "
                    f"{input.device} and {kind} tensor at {tensor.device}"
                )


def _check_weights(call: Call, weights: list[tuple[str, Tensor]]) -> None:
    for name, weight in weights[:2]:
        if weight.dim() != 2:
            raise RuntimeError(f"{name} must be a matrix, got shape {tuple(weight.shape)}")
    # weight_ih sets the sizes of the input and the gates; weight_hh sets only a projection's.
    cell, (first, _), (rows, inputs) = CELLS[call.cell], weights[0], call.weights[0].shape
    if _surely(rows % cell.gates != 0):
        raise RuntimeError(
            f"{first} has {rows} rows, which do not make up the {cell.family}'s {cell.gates} gates"
        )
    hidden = rows // cell.gates
    sizes = schema.Sizes(inputs, call.sizes().outputs if call.flags & schema.PROJECTION else hidden, hidden)
    shapes = schema.weight_shapes(call.cell, call.flags, call.layers(), sizes)
    for name, weight in weights:
        if _differs(weight.shape, shapes[name]):
            raise RuntimeError(
                f"{name} has shape {tuple(weight.shape)}, expected {shapes[name]} "
                f"to go with {first} of shape {(rows, inputs)}"
            )


def _check_step(call: Call) -> None:
    (batch, width), sizes = call.input.shape, call.sizes()
    if _surely(width != sizes.inputs):
        raise RuntimeError(f"input has inconsistent input_size: got {width} expected {sizes.inputs}")
    for index, part in enumerate(call.state):
        if part is not None and _surely(part.shape[0] != batch):
            raise RuntimeError(
                f"Input batch size {batch} doesn't match hidden{index} batch size {part.shape[0]}"
            )
        if part is not None and _surely(part.shape[1] != sizes.hidden):
            raise RuntimeError(
                f"hidden{index} has inconsistent hidden_size: got {part.shape[1]}, expected {sizes.hidden}"
            )


def _check_sequence(call: Call) -> None:
    input, batch_sizes = call.input, call.batch_sizes
    if _surely(input.shape[-1] != call.weights[0].shape[1]):
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. "
            f"Expected {call.weights[0].shape[1]}, got {input.shape[-1]}"
        )
    steps = input.shape[0] if batch_sizes is None else batch_sizes.numel()
    if _surely(steps == 0):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if batch_sizes is not None:
        if holds_values(batch_sizes):
            _check_batch_sizes(batch_sizes, input.shape[0])
            _check_states(call, int(batch_sizes[0]))
        return
    batch = input.shape[1]
    _check_states(call, batch)
    if call.lengths is not None and call.mask() is None:
        check_length_shape(call.lengths, batch)
        if holds_values(call.lengths) and call.lengths.is_cpu:
            check_length_range(call.lengths, steps)


def _check_batch_sizes(batch_sizes: Tensor, tokens: int) -> None:
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64:
        raise RuntimeError("batch_sizes must be a 1-D int64 tensor")
    sizes = check_storage(batch_sizes, "batch_sizes").tolist()
    if sizes != sorted(sizes, reverse=True) or sizes[-1] < 1:
        raise RuntimeError("batch_sizes must be positive and must not increase")
    if sum(sizes) != tokens:
        raise RuntimeError(f"batch_sizes sums to {sum(sizes)}, but the packed data has {tokens} rows")


def _check_states(call: Call, batch: int) -> None:
    widths = call.state_widths()
    for index, (part, width) in enumerate(zip(call.state, widths, strict=False)):
        expected = (call.layers() * call.directions(), batch, width)
        if part is not None and _differs(part.shape, expected):
            name = "hidden" if len(widths) == 1 else f"hidden[{index}]"
            raise RuntimeError(f"Expected {name} size {expected}, got {list(part.shape)}")
