"""Runs a recurrence on the kernels. Its derivatives and its vmap are recurrences too, so they all compose."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _torch
from .._ops.checks import check_storage
from .._ops.kernels import call_op
from .._ops.transforms import apply, rules_apply, wants_gradient
from .adjoint import choose_record, differentiate
from .encode import Program, encode
from .evaluate import evaluate
from .graph import Node, Recurrence, join, operands_of
from .mapped import Folding, fold, plan_folding, sums_by_sample
from .tangent import Tangent, push_forward

_run_program = torch.ops.fused_rnn.run_program.default
Extent = tuple[int, int, bool]  # steps, batch, and whether time runs in reverse
Needs = frozenset[int]  # operands, by number


class Kernel:
    """A recurrence, with its program and its derivatives, each made when it is first wanted."""

    def __init__(self, recurrence: Recurrence, needs: Needs = frozenset(), record: Sequence[Node] = ()) -> None:
        self.recurrence, self.needs, self.record = recurrence, needs, record
        self._recording: dict[Needs, Kernel] = {}
        self._adjoints: dict[tuple[Needs, tuple[bool, ...]], tuple[Kernel, dict[int, int]]] = {}
        self._tangents: dict[Needs, tuple[Kernel, Tangent]] = {}

    @cached_property
    def program(self) -> Program:
        return encode(self.recurrence)

    @cached_property
    def read_by_adjoints(self) -> set[int]:
        results = len(self.recurrence.outputs) + len(self.recurrence.carries) + len(self.recurrence.sums)
        return operands_of(self.adjoint(self.needs, (True,) * results)[0].recurrence)

    @cached_property
    def folded(self) -> tuple["Kernel", Folding]:
        folding = plan_folding(self.recurrence)
        return Kernel(folding.recurrence) if self.recurrence.sums else self, folding

    def recording(self, needs: Needs) -> "Kernel":
        """The same, with what those operands' gradients are computed from as one more output."""
        if needs not in self._recording:
            record, outputs = choose_record(self.recurrence, needs), self.recurrence.outputs
            longer = self.recurrence._replace(outputs=(*outputs, join(record))) if record else self.recurrence
            self._recording[needs] = Kernel(longer, needs, record)
        return self._recording[needs]

    def adjoint(self, needs: Needs, present: tuple[bool, ...]) -> tuple["Kernel", dict[int, int]]:
        """Where `present` says which results have a gradient. With it, the result for each operand."""
        if (needs, present) not in self._adjoints:
            recurrence, result_of = differentiate(self.recurrence, self.record, needs, present)
            self._adjoints[needs, present] = Kernel(recurrence), result_of
        return self._adjoints[needs, present]

    def tangent(self, tangents: Sequence[Tensor | None]) -> tuple["Kernel", Tangent]:
        moving = frozenset(index for index, tangent in enumerate(tangents) if tangent is not None)
        if moving not in self._tangents:
            tangent = push_forward(self.recurrence, moving)
            self._tangents[moving] = Kernel(tangent.recurrence), tangent
        return self._tangents[moving]

    def padded(self, operands: Sequence[Any]) -> list[Any]:
        return [*operands, *[None] * (self.recurrence.operand_count - len(operands))]

    def __call__(self, operands: Sequence[Any], extent: Extent, records: bool = True) -> list[Tensor]:
        """Operands are float32 or float64, and None where the recurrence has no use for them.

        Without `records`, a backward pass has to run the recurrence again first.
        """
        if not rules_apply(operands):
            return evaluate(self.recurrence, operands, *extent)
        if _may_unpack_duals(operands):  # a Function's jvp would compute the values a second time
            pairs = [(None, None) if t is None else forward_ad.unpack_dual(t) for t in operands]
            values, tangents = zip(*pairs, strict=True)
            if any(tangent is not None for tangent in tangents):
                return list(map(forward_ad.make_dual, *self.with_tangents(values, tangents, extent)))
        return self._differentiably(operands, extent, records)

    def with_tangents(
        self, operands: Sequence[Any], tangents: Sequence[Any], extent: Extent
    ) -> tuple[list[Tensor], list[Tensor]]:
        kernel, places = self.tangent(tangents)
        results = kernel._differentiably([*self.padded(operands), *tangents], extent, records=False)
        return [results[index] for index in places.values], [results[index] for index in places.tangents]

    def _differentiably(self, operands: Sequence[Any], extent: Extent, records: bool) -> list[Tensor]:
        needs = frozenset(i for i, t in enumerate(operands) if torch.is_grad_enabled() and wants_gradient(t))
        if not needs and not _torch.is_transformed():
            return self.run(operands, extent)
        kernel = self.recording(needs) if needs and records else self
        results = list(apply(_Recur, kernel, extent, *operands))
        if kernel is not self and kernel.record:
            del results[len(self.recurrence.outputs)]
        return results

    def run(self, operands: Sequence[Any], extent: Extent) -> list[Tensor]:
        program = self.program
        laid_out = [_laid_out(operands[index], index in program.matrices) for index in program.operands]
        return call_op(_run_program, program.words, laid_out, *extent)


# Steps that differ only in their batch have one recurrence.
kernel_of = lru_cache(maxsize=256)(Kernel)


def _may_unpack_duals(operands: Sequence[Any]) -> bool:
    """Tangents are on top, and no backward pass can look for them among the saved tensors."""
    top = _torch.transforms()[-1:]
    if top == ["duals"]:
        return not (torch.is_grad_enabled() and any(map(wants_gradient, operands)))
    return top == ["jvp"]


def _laid_out(operand: Tensor, is_matrix: bool) -> Tensor:
    """Itself if its rows' elements are adjacent, or a matrix's columns'."""
    if operand.is_contiguous():
        return operand
    strides = operand.stride()
    if is_matrix:
        rows, width = operand.shape
        is_plain = strides[0] >= width if strides[1] == 1 else strides[0] == 1 and strides[1] >= rows
    else:
        is_plain = strides[-1] == 1
    return operand if is_plain else check_storage(operand).contiguous()


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        kernel, extent, *operands = arguments
        return tuple(kernel.run(operands, extent))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        kernel, extent, *operands = inputs
        shapes = {i: t.shape for i, t in enumerate(operands) if ctx.needs_input_grad[2 + i]}
        ctx.settings = kernel, extent, shapes
        ctx.set_materialize_grads(False)
        if _torch.is_transformed():
            ctx.save_for_forward(*operands)
        record = output[len(kernel.recurrence.outputs) - 1] if kernel.record else None
        if shapes and kernel.needs.issuperset(shapes):
            operands = [t if i in kernel.read_by_adjoints else None for i, t in enumerate(operands)]
        ctx.save_for_backward(*operands, record)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        kernel, (steps, batch, reverse), shapes = ctx.settings
        *operands, record = ctx.saved_tensors
        needs, gradients = frozenset(shapes), [None] * len(operands)
        if all(gradient is None for gradient in incoming):
            return None, None, *gradients
        if not needs <= kernel.needs:
            last, kernel = len(kernel.recurrence.outputs), kernel.recording(needs)
            if kernel.record:
                record = kernel(operands, (steps, batch, reverse), records=False)[last]
                incoming = (*incoming[:last], None, *incoming[last:])
        adjoint, result_of = kernel.adjoint(needs, tuple(gradient is not None for gradient in incoming))
        # torch.func asks for create_graph whether or not it will differentiate again.
        records = _torch.transforms().count("grad") > 1 or not _torch.is_transformed()
        results = adjoint([*kernel.padded(operands), record, *incoming], (steps, batch, not reverse), records)
        for operand, result in result_of.items():
            gradients[operand] = results[result].sum_to_size(shapes[operand])
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        kernel, extent, _ = ctx.settings
        return tuple(kernel.with_tangents(ctx.saved_tensors, tangents[2:], extent)[1])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        kernel, (steps, batch, reverse), *operands = arguments
        axes, count, (unsummed, folding) = in_dims[2:], info.batch_size, kernel.folded
        if any(axes[index] is not None for index in folding.shared):
            each = [[t] * count if a is None else t.unbind(a) for t, a in zip(operands, axes, strict=True)]
            runs = [kernel(own, (steps, batch, reverse), records=False) for own in zip(*each, strict=True)]
            return tuple(torch.stack(parts) for parts in zip(*runs, strict=True)), 0

        operands = [
            fold(t, axis, count, batch) if t is not None and i in folding.by_row else None if axis is not None else t
            for i, (t, axis) in enumerate(zip(operands, axes, strict=True))
        ]
        results = unsummed(operands, (steps, count * batch, reverse), records=False)
        outputs, states = results[: len(kernel.recurrence.outputs)], results[len(unsummed.recurrence.outputs) :]
        sums = sums_by_sample(kernel.recurrence.sums, folding, operands, results, (steps, count, batch))
        by_row = [result.unflatten(-2, (count, batch)) for result in (*outputs, *states)]
        return (*by_row, *sums), (*[1] * len(outputs), *[0] * (len(states) + len(sums)))
