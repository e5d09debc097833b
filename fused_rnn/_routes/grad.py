"""The built-in kernels under torch.func.grad and vjp, alone or inside a vmap over samples.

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
from .._ops import axes, kernels
from .._ops.call import FIRST_WEIGHT, Call
from .._ops.dtypes import under_autocast
from .._ops.schema import BY_ROW, SAVE
from .._ops.transforms import apply, rules_apply
from .._scan.layers import can_fuse, repays_fusing, run_differentiably
from . import vmap
from .autograd import in_op_slots

_Tensors = Sequence[Any]  # None for what is absent
_MARKS = Call._fields[Call._fields.index("batch_sizes") : Call._fields.index("zoneout")]
_FEWEST_WEIGHTS = 2**15  # in W_hh. Below that, the reference is through with a few steps before torch.func is


def repays_a_function(call: Call) -> bool:
    return repays_fusing(call) or (can_fuse(call) and call.weights[1].numel() >= _FEWEST_WEIGHTS)


def run_under_grad(call: Call) -> Sequence[Tensor]:
    return _run(under_autocast(call))[:-1]


def run_by_sample(call: Call) -> Sequence[Tensor]:
    """Under vmap(grad), for a call that has a row to a sample."""
    return axes.run_time_major(run_under_grad, call)


def _run(call: Call) -> Sequence[Tensor]:
    """The results, and then `saved`."""
    marks = [getattr(call, name) for name in _MARKS]
    copies = [None if mark is None else mark.clone() for mark in marks]  # against edits
    slots: list[Any] = [*call.operands(), *copies]
    form = _Form(call.cell, call.flags, call.zoneout, [slot is not None for slot in slots])
    return apply(_Forward, form, *compress(slots, form.present))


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

    def folded(self, tensors: _Tensors, in_dims: _Tensors, count: int) -> Call:
        return vmap.fold_call(self.call(tensors), self.call(in_dims), count)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(kernels.forward(arguments[0].call(arguments[1:]), None, SAVE))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.form, ctx.is_mapped = inputs[0], vmap.is_mapped(inputs[1])
        ctx.save_for_backward(output[-1], *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, in_dims: _Tensors, form: _Form, *tensors: Tensor) -> Any:
        """`saved` is that of all the samples."""
        *results, saved = _run(form.folded(tensors, in_dims[1:], info.batch_size))
        results, out_dims = vmap.unfold(results, info.batch_size)
        return (*results, saved), (*out_dims, None)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        (saved, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        gradients = _Gradients(ctx.form, needs, [gradient is not None for gradient in incoming[:-1]])
        given: list[Any] = [*tensors, *compress(incoming, gradients.reached)]
        # The kernels serve no vmap but the one that the forward pass was under.
        others = [kind for kind in _torch.transforms() if kind != "grad"]
        if others == (["vmap"] if ctx.is_mapped else []) and rules_apply(incoming):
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
        return tuple(self.run(self.form.call(tensors), SAVE, saved, incoming))

    def operands_needs(self) -> list[bool]:
        return [bool(need) for need in _in_places(self.needs, self.form.present)[: -len(_MARKS)]]

    def run(self, call: Call, flags: int, saved: Tensor, incoming: _Tensors) -> list[Tensor]:
        call, needs = call._replace(flags=call.flags | flags), self.operands_needs()
        found = kernels.backward(call, None, saved, in_op_slots(call, tuple(incoming)), needs)
        pairs = zip(found, compress(call.operands(), needs), strict=True)
        return [g if g.dtype == operand.dtype else g.to(operand.dtype) for g, operand in pairs]

    def by_equations(self, *given: Tensor) -> _Tensors:
        tensors, incoming = self.split(given)
        return pull_back(lambda *own: run_differentiably(self.form.call(own)), tensors, self.needs, incoming)


@dataclass
class _MappedGradients:
    """The same for each of vmap's samples, which have a row each. Those are its results' first axis."""

    each: _Gradients
    in_dims: tuple[int | None, ...]
    count: int

    def by_kernels(self, saved: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        each, count = self.each, self.count
        (tensors, incoming), (in_dims, incoming_dims) = each.split(given), each.split(self.in_dims)
        incoming = [vmap.fold(g, axis, count) for g, axis in zip(incoming, incoming_dims, strict=True)]
        found = each.run(each.form.folded(tensors, in_dims, count), SAVE | BY_ROW, saved, incoming)
        with_rows = sum(each.operands_needs()[:FIRST_WEIGHT])
        return *(part.movedim(-2, 0).unsqueeze(-2) for part in found[:with_rows]), *found[with_rows:]

    def by_equations(self, *given: Tensor) -> _Tensors:
        return torch.vmap(self.each.by_equations, self.in_dims)(*given)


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
    def vmap(info: Any, in_dims: _Tensors, each: _Gradients, *tensors: Tensor) -> Any:
        mapped = _MappedGradients(each, tuple(in_dims[2:]), info.batch_size)
        found = tuple(apply(_Backward, mapped, *tensors))
        return found, (0,) * len(found)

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
