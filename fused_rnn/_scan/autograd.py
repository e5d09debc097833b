"""Runs a recurrence on the kernels. Its backward pass is another, so derivatives of any order are fused."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._ops.checks import check_storage, have_storage
from .._ops.kernels import call_op
from .adjoint import choose_record, differentiate
from .encode import Program, encode
from .evaluate import evaluate
from .graph import Node, Recurrence, join, operands_of

_run_program = torch.ops.fused_rnn.run_program.default
Extent = tuple[int, int, bool]  # steps, batch, and whether time runs in reverse


class Kernel:
    """A recurrence, with its program and its derivatives, each made when it is first wanted."""

    def __init__(
        self, recurrence: Recurrence, needs: frozenset[int] = frozenset(), record: Sequence[Node] = ()
    ) -> None:
        self.recurrence, self.needs, self.record = recurrence, needs, record
        self._recording: dict[frozenset[int], Kernel] = {}
        self._adjoints: dict[tuple[bool, ...], tuple[Kernel, dict[int, int]]] = {}

    @cached_property
    def program(self) -> Program:
        return encode(self.recurrence)

    @cached_property
    def read_by_adjoints(self) -> set[int]:
        results = len(self.recurrence.outputs) + len(self.recurrence.carries) + len(self.recurrence.sums)
        return operands_of(self.adjoint((True,) * results)[0].recurrence)

    def recording(self, needs: frozenset[int]) -> "Kernel":
        """The same, with what those operands' gradients are computed from as one more output."""
        if needs not in self._recording:
            record, outputs = choose_record(self.recurrence, needs), self.recurrence.outputs
            longer = self.recurrence._replace(outputs=(*outputs, join(record))) if record else self.recurrence
            self._recording[needs] = Kernel(longer, needs, record)
        return self._recording[needs]

    def adjoint(self, present: tuple[bool, ...]) -> tuple["Kernel", dict[int, int]]:
        """Where `present` says which results have a gradient. With it, the result for each operand."""
        if present not in self._adjoints:
            recurrence, result_of = differentiate(self.recurrence, self.record, self.needs, present)
            self._adjoints[present] = Kernel(recurrence), result_of
        return self._adjoints[present]

    def __call__(self, operands: Sequence[Any], extent: Extent) -> list[Tensor]:
        """Operands are float32 or float64, and None where the recurrence has no use for them."""
        wanting = [i for i, operand in enumerate(operands) if operand is not None and operand.requires_grad]
        if not (wanting and torch.is_grad_enabled()):
            return self.run(operands, extent)
        kernel = self.recording(frozenset(wanting))
        results = list(_Recur.apply(kernel, extent, *operands))
        if kernel.record:
            del results[len(self.recurrence.outputs)]
        return results

    def run(self, operands: Sequence[Any], extent: Extent) -> list[Tensor]:
        program = self.program
        laid_out = [_laid_out(operands[index], index in program.matrices) for index in program.operands]
        return call_op(_run_program, program.words, laid_out, *extent)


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
    def forward(ctx: Any, kernel: Kernel, extent: Extent, *operands: Any) -> Any:
        results = kernel.run(operands, extent)
        ctx.settings = kernel, extent, {index: operands[index].shape for index in kernel.needs}
        record = results[len(kernel.recurrence.outputs) - 1] if kernel.record else None
        read = kernel.read_by_adjoints
        ctx.save_for_backward(*[operand if i in read else None for i, operand in enumerate(operands)], record)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        kernel, (steps, batch, reverse), shapes = ctx.settings
        *operands, record = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(operands)
        if any(present := tuple(gradient is not None for gradient in incoming)):
            adjoint, result_of = kernel.adjoint(present)
            unused = [None] * (kernel.recurrence.operand_count - len(operands))
            operands, extent = [*operands, *unused, record, *incoming], (steps, batch, not reverse)
            is_plain = not _torch.is_transformed() and have_storage(incoming)
            results = (
                adjoint(operands, extent) if is_plain else evaluate(adjoint.recurrence, operands, *extent)
            )
            for operand, result in result_of.items():
                gradients[operand] = results[result].sum_to_size(shapes[operand])
        return None, None, *gradients
