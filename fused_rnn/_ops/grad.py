"""The built-in kernels under torch.func.grad and vjp.

These always ask for a backward pass that can be differentiated, and seldom do differentiate it. So that pass
runs the kernels too, and only its own derivative goes back to the equations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._scan.layers import run_differentiably
from . import kernels
from .autograd import in_op_slots
from .call import FIRST_WEIGHT, Call
from .dtypes import under_autocast
from .schema import SAVE
from .transforms import apply, rules_apply

_Tensors = Sequence[Any]  # None for what is absent
_MARKS = slice(Call._fields.index("batch_sizes"), Call._fields.index("zoneout"))
_MARK_COUNT = _MARKS.stop - _MARKS.start


def run_under_grad(call: Call) -> Sequence[Tensor]:
    call = under_autocast(call)
    marks = [None if mark is None else mark.clone() for mark in call[_MARKS]]  # kept from the caller's edits
    describe = partial(_call_of, call.cell, call.flags, call.zoneout)
    return apply(_Forward, describe, *call.operands(), *marks)[:-1]


def _call_of(cell: int, flags: int, zoneout: float, tensors: _Tensors) -> Call:
    """A Function sees only the tensors that are arguments of their own: the operands, then the marks."""
    state, weights = tuple(tensors[1:FIRST_WEIGHT]), tensors[FIRST_WEIGHT:-_MARK_COUNT]
    return Call(tensors[0], weights, cell, flags, state, *tensors[-_MARK_COUNT:])._replace(zoneout=zoneout)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(kernels.forward(arguments[0](arguments[1:]), None, SAVE))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.describe = inputs[0]
        ctx.save_for_backward(output[-1], *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (saved, *tensors), needs, incoming = ctx.saved_tensors, ctx.needs_input_grad[1:], incoming[:-1]
        gradients = _Gradients(ctx.describe, needs)
        if set(_torch.transforms()) <= {"grad"} and rules_apply(incoming):
            found = apply(_Backward, gradients, saved, *tensors, *incoming)
        else:
            found = gradients.by_equations(*tensors, *incoming)
        return None, *_in_places(found, needs)


class _Gradients:
    """Of the tensors that `needs` marks, as a function of all the tensors and the results' gradients."""

    def __init__(self, describe: Callable[[_Tensors], Call], needs: Sequence[bool]) -> None:
        self.describe, self.needs = describe, needs

    def by_kernels(self, saved: Tensor, *given: Any) -> tuple[Tensor, ...]:
        call, incoming = self.describe(given[: len(self.needs)]), given[len(self.needs) :]
        call = call._replace(flags=call.flags | SAVE)
        found = kernels.backward(call, None, saved, in_op_slots(call, incoming), self.needs[:-_MARK_COUNT])
        wanting = [tensor for tensor, need in zip(given, self.needs, strict=False) if need]
        return tuple(gradient.to(tensor.dtype) for gradient, tensor in zip(found, wanting, strict=True))

    def by_equations(self, *given: Any) -> _Tensors:
        tensors, incoming = given[: len(self.needs)], given[len(self.needs) :]
        return pull_back(lambda *all: run_differentiably(self.describe(all)), tensors, self.needs, incoming)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return arguments[0].by_kernels(*arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.gradients = inputs[0]
        ctx.save_for_backward(*inputs[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[2:]
        found = pull_back(ctx.gradients.by_equations, ctx.saved_tensors, needs, incoming)
        return None, None, *_in_places(found, needs)


def pull_back(
    function: Callable[..., _Tensors], arguments: _Tensors, needs: Sequence[bool], incoming: _Tensors
) -> _Tensors:
    """The gradients of the arguments that `needs` marks, from those of the function's results."""
    # A view sheds the wrapper of a transform that has ended. torch's ops fail on two of those.
    wanting = [argument[...] for argument, need in zip(arguments, needs, strict=True) if need]

    def used_results(*varied: Tensor) -> list[Tensor]:
        places = zip(_in_places(varied, needs), arguments, strict=True)
        results = function(*[fixed if new is None else new for new, fixed in places])
        return [result for result, gradient in zip(results, incoming, strict=True) if gradient is not None]

    if not (present := [gradient for gradient in incoming if gradient is not None]):
        return [torch.zeros_like(argument) for argument in wanting]
    return torch.func.vjp(used_results, *wanting)[1](present)


def _in_places(found: _Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needs]
