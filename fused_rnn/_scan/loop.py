"""Runs a step function over time: on the kernels if its first step can stand for all, else in Python."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._export.standard import why_no_kernels
from .._ops.checks import autocast_dtype, check_storage, holds_values, is_recorded
from .._ops.transforms import rules_apply
from .autograd import Kernel, is_direct, kernel_of
from .calls import translate
from .graph import Unfusable
from .proof import why_unproved
from .surroundings import Surroundings
from .tape import Tape
from .translate import Step

Tensors = Sequence[Tensor]
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "multinomial", "gumbel", "poisson", "rrelu")


class Loop(NamedTuple):
    step: Callable[[Tensors, Tensors], Any]  # from one time's inputs and the state, to the next state
    inputs: Tensors  # each (T, B, ...)
    state: Tensors  # each (B, ...)
    reverse: bool = False
    live: Tensor | None = None  # (T, B). Where it is False the state is kept, and the outputs are zero
    reset: Tensor | None = None  # (T, B)
    outputs: int = 1  # how many parts of the state are returned for every step
    records: bool = True  # else the backward pass runs the loop again first
    # From the step's result and the state before it, to the parts of the next. No tape watches this.
    unpack: Callable[[Any, Tensors], Tensors] = lambda result, state: result
    cell: Any = None  # if the step only passes its arguments on to this, it is all that can have side effects

    def times(self) -> range:
        return range(self.inputs[0].shape[0])[:: -1 if self.reverse else 1]

    def cuts(self) -> Tensor | None:
        """Where the state is zeroed on its way into a step. reset[t] lies between t-1 and t."""
        if self.reset is None:
            return None
        cuts = self.reset if self.live is None else self.reset & self.live
        return torch.cat([cuts[1:], torch.zeros_like(cuts[:1])]) if self.reverse else cuts


class Fused(NamedTuple):
    kernel: Kernel
    constants: list[Tensor]
    dtype: torch.dtype  # that it computes in


@_torch.compiled_only_inline
def run_loop(loop: Loop) -> tuple[Tensors, Tensors]:
    """Returns the outputs, each (T, B, ...), and the last state."""
    if is_dynamo_compiling() and _torch.may_break_graph():  # else it is unrolled
        return torch.compiler.disable(run_loop)(loop)
    if why_not_tried(loop):
        return run_in_python(loop)
    cuts = loop.cuts()
    first, fused = try_first_step(loop, cuts)
    if isinstance(fused, str):
        warnings.warn(f"fused_rnn runs this cell in a Python loop, since it {fused}", stacklevel=3)
        return run_in_python(loop, first)

    steps, batch = loop.inputs[0].shape[:2]
    marks = [None if marks is None else marks.unsqueeze(-1) for marks in (loop.live, cuts)]
    flat = [*(_flat(input, 2) for input in loop.inputs), *(_flat(part, 1) for part in loop.state), *marks]
    operands = [t if t is None or t.dtype is fused.dtype else t.to(fused.dtype) for t in flat]
    results = fused.kernel([*operands, *fused.constants], (steps, batch, loop.reverse), loop.records)
    shaped = [_like(*pair) for pair in zip(results, [*first[: loop.outputs], *first], strict=True)]
    return shaped[: loop.outputs], shaped[loop.outputs :]


def why_not_tried(loop: Loop) -> str:
    """Where the loop itself is what is wanted, or all that there is."""
    tensors = [*loop.inputs, *loop.state]
    if is_direct(tensors):
        return ""
    if not rules_apply(tensors):
        return "the call is being traced or transformed, or its tensors are empty or not ordinary ones"
    device = tensors[0].device
    if why_no_kernels(device):
        return "there are no kernels for this device"
    return why_unproved(device) if device.type == "cuda" else ""


def try_first_step(loop: Loop, cuts: Tensor | None) -> tuple[Tensors, Fused | str]:
    """Really runs it, so that a loop can go on from its results. Also the kernel, or why there is none."""
    for tensor in (*loop.inputs, *loop.state):
        check_storage(tensor)
    device, (inputs, state) = loop.inputs[0].device, _first_arguments(loop, cuts)
    surroundings, generators = (
        Surroundings(loop.step if loop.cell is None else loop.cell),
        _generator_states(device),
    )
    tape = Tape([*inputs, *state])
    first = loop.unpack(tape.run(loop.step, inputs, state), state)
    results, (_, tensors, foreign, odd, *_) = tape.slots_of(first), tape.ledger

    if tape.objection:
        return first, tape.objection
    if odd:
        return first, f"uses a {type(odd[0]).__name__} that is not an ordinary dense tensor"
    if not all(map(torch.equal, generators, _generator_states(device))):
        names = [name for name in tape.names if name.startswith(_RANDOM)]
        return first, f"draws random numbers at each step{f', with {names[0]}' if names else ''}"
    if surroundings.have_changed():
        return first, "has a side effect at each step: it changes an attribute, a variable or a container"
    if surroundings.opaque:
        return first, f"uses {surroundings.opaque}, which scan cannot see into"
    if any(type(t) is Tensor and not surroundings.have(t) for t in foreign):
        return first, "uses a tensor that comes from NumPy, TorchScript, an extension or an autograd.Function"
    if any(part.device != device for part in (*state, *first)):
        return first, "has a state that lies on another device"

    step = Step(
        tuple(tape.entries),
        tape.arguments[: len(inputs)],
        tape.arguments[len(inputs) :],
        results,
        loop.outputs,
        loop.live is not None,
        cuts is not None,
        autocast_dtype(inputs[0]) is not None,
    )
    try:
        compiled = _compile(step)
    except TypeError:  # from hashing
        return first, "passes a torch function something other than tensors and numbers"
    if isinstance(compiled, str):
        return first, compiled
    kernel, constants, dtype = compiled
    return first, Fused(
        kernel, [_prepared(tensors[n], shape, dtype, device) for n, shape in constants], dtype
    )


@lru_cache(maxsize=256)
def _compile(step: Step) -> tuple[Kernel, list[tuple[int, tuple[int, ...]]], torch.dtype] | str:
    if not all(slot.dtype.is_floating_point for slot in (*step.state, *step.results)):
        return "has a state that is not floating-point"
    try:
        recurrence, constants = translate(step)
    except Unfusable as error:
        return str(error)
    slots = [*step.inputs, *step.state, *step.results, *(slot for e in step.entries for slot in e.results)]
    if any(slot.dtype.is_complex for slot in slots):
        return "uses complex numbers"
    is_double = any(slot.dtype == torch.float64 for slot in slots)
    return kernel_of(recurrence), constants, torch.float64 if is_double else torch.float32


def _prepared(constant: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    constant = constant if constant.shape == shape else constant.reshape(shape)
    return constant if constant.dtype is dtype and constant.device == device else constant.to(device, dtype)


def _like(result: Tensor, part: Tensor) -> Tensor:
    result = result if part.dim() == 2 else result.view(*result.shape[:-1], *part.shape[1:])
    return result if result.dtype is part.dtype else result.to(part.dtype)


def _flat(tensor: Tensor, leading: int) -> Tensor:
    return tensor if tensor.dim() == leading + 1 else tensor.reshape(*tensor.shape[:leading], -1)


def _generator_states(device: torch.device) -> list[Tensor]:
    has_own = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if has_own else [])]


def _choose(rows: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    """`rows` is (B,). None means zeros."""
    condition = rows.view(-1, *[1] * (chosen.dim() - 1))
    return torch.where(condition, chosen, torch.zeros_like(chosen) if other is None else other)


def _cut(state: Tensors, rows: Tensor) -> Tensors:
    return [_choose(~rows, part, None) for part in state]


def _first_arguments(loop: Loop, cuts: Tensor | None) -> tuple[Tensors, Tensors]:
    """Each row's inputs and state at its first live step. A row that has none borrows another's.

    They are new tensors, since the cell may also have captured the initial state, and two parts may be one.
    """
    t: Any = -1 if loop.reverse else 0
    rows: Any = ...
    if loop.live is not None:
        has_any, live = loop.live.any(0), (loop.live.flip(0) if loop.reverse else loop.live).int()
        steps, batch = live.shape
        rows = torch.where(has_any, torch.arange(batch, device=live.device), has_any.int().argmax())
        t = steps - 1 - live.argmax(0)[rows] if loop.reverse else live.argmax(0)[rows]
    state: Tensors = [part[rows] for part in loop.state]
    if cuts is not None:
        state = _cut(state, cuts[t, rows])
    return [input[t, rows] for input in loop.inputs], state


class _Unused(torch.autograd.Function):
    """Gives its argument no gradient, which unlike a zero one survives an infinite slope."""

    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, gradient: None)


def run_in_python(loop: Loop, first: Tensors | None = None) -> tuple[Tensors, Tensors]:
    """`first` is the first step's result, if it has been run.

    A row that is not live repeats a step that is. Of padding or zeros the cell might make 0 / 0, and though
    that result is dropped, the weights' gradients would be NaN.
    """
    frames, cuts, state, history = [input.unbind() for input in loop.inputs], loop.cuts(), loop.state, {}
    live = loop.live if loop.inputs[0].shape[1] else None
    given = [] if live is None else [part for parts in _first_arguments(loop, cuts) for part in parts]
    is_all_padding = live is not None and _can_read(live) and not live.any()
    for t in loop.times():
        state = state if cuts is None else _cut(state, cuts[t])
        arguments = [*(frame[t] for frame in frames), *state]
        if live is not None:
            given = [_choose(live[t], new, old) for new, old in zip(arguments, given, strict=True)]
            arguments = [part.clone() for part in given]  # the cell may edit them
        new = first or loop.unpack(loop.step(arguments[: len(frames)], arguments[len(frames) :]), state)
        new, first = list(map(_Unused.apply, new)) if is_all_padding else new, None
        history[t] = new[: loop.outputs]
        if live is not None:
            history[t] = [_choose(live[t], part, None) for part in history[t]]
            new = [_choose(live[t], after, before) for after, before in zip(new, state, strict=True)]
        state = new
    return [torch.stack(parts) for parts in zip(*(history[t] for t in sorted(history)), strict=True)], state


def _can_read(marks: Tensor) -> bool:
    is_captured = marks.is_cuda and torch.cuda.is_current_stream_capturing()
    return holds_values(marks) and not (is_captured or is_recorded())
