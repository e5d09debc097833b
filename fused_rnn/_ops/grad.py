"""The built-in kernels under torch.func.grad and vjp.

These always ask for a backward pass that can be differentiated, and seldom do differentiate it. So that pass
runs the kernels too, and only its own derivative goes back to the equations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._scan.layers import run_differentiably
from . import kernels
from .autograd import in_op_slots
from .call import Call
from .dtypes import under_autocast
from .schema import SAVE
from .transforms import apply, rules_apply

_Tensors = Sequence[Any]  # None for what is absent
_MARKS = Call._fields[Call._fields.index("batch_sizes") : Call._fields.index("zoneout")]


def run_under_grad(call: Call) -> Sequence[Tensor]:
    call = under_autocast(call)
    marks = [getattr(call, name) for name in _MARKS]
    slots = [*call.operands(), *(None if mark is None else mark.clone() for mark in marks)]  # against edits
    form = _Form(call.cell, call.flags, call.zoneout, [slot is not None for slot in slots])
    return apply(_Forward, form, *compress(slots, form.present))[:-1]


@dataclass
class _Form:
    """A call less its tensors. Those must be a Function's own arguments, and each argument costs time."""

    cell: int
    flags: int
    zoneout: float
    present: list[bool]  # of its operands, and then its marks

    def call(self, tensors: _Tensors) -> Call:
        slots = _in_places(tensors, self.present)
        marks = dict(zip(_MARKS, slots[-len(_MARKS) :], strict=True))
        call = Call(slots[0], (), self.cell, self.flags, zoneout=self.zoneout, **marks)
        return call.with_operands(slots[: -len(_MARKS)])


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(kernels.forward(arguments[0].call(arguments[1:]), None, SAVE))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.form = inputs[0]
        ctx.save_for_backward(output[-1], *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (saved, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        gradients = _Gradients(ctx.form, needs, [gradient is not None for gradient in incoming[:-1]])
        given: list[Any] = [*tensors, *compress(incoming, gradients.reached)]
        if set(_torch.transforms()) <= {"grad"} and rules_apply(incoming):
            return None, *_in_places(apply(_Backward, gradients, saved, *given), needs)
        return None, *_in_places(gradients.by_equations(*given), needs)


@dataclass
class _Gradients:
    """A backward pass, as a function of the call's tensors and of the gradients that reach its results."""

    form: _Form
    needs: Sequence[bool]  # of those tensors
    reached: Sequence[bool]  # of the results

    def split(self, given: _Tensors) -> tuple[_Tensors, _Tensors]:
        return given[: len(self.needs)], _in_places(given[len(self.needs) :], self.reached)

    def by_kernels(self, saved: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        tensors, incoming = self.split(given)
        call = self.form.call(tensors)._replace(flags=self.form.flags | SAVE)
        needs = [bool(need) for need in _in_places(self.needs, self.form.present)[: -len(_MARKS)]]
        found = kernels.backward(call, None, saved, in_op_slots(call, tuple(incoming)), needs)
        return tuple(g.to(t.dtype) for g, t in zip(found, compress(tensors, self.needs), strict=True))

    def by_equations(self, *given: Tensor) -> _Tensors:
        tensors, incoming = self.split(given)
        return pull_back(lambda *own: run_differentiably(self.form.call(own)), tensors, self.needs, incoming)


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
    wanting = [argument[...] for argument in compress(arguments, needs)]

    def used_results(*varied: Tensor) -> list[Tensor]:
        places = zip(_in_places(varied, needs), arguments, strict=True)
        results = function(*[fixed if new is None else new for new, fixed in places])
        return [result for result, gradient in zip(results, incoming, strict=True) if gradient is not None]

    if not (present := [gradient for gradient in incoming if gradient is not None]):
        return [torch.zeros_like(argument) for argument in wanting]
    return torch.func.vjp(used_results, *wanting)[1](present)


def _in_places(found: _Tensors, needs: Sequence[bool]) -> list[Any]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needs]
