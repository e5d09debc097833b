"""Runs a recurrence on the kernels. Its derivatives and its vmap are recurrences too, so they all compose."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _torch
from .._native import _C
from .._ops.asked import asked_for
from .._ops.checks import check_storage
from .._ops.kernels import call_op
from .._ops.transforms import apply, rules_apply, wants_gradient
from .._torch import is_watched
from .adjoint import choose_record, differentiate
from .encode import Program, encode
from .evaluate import evaluate
from .graph import Node, Recurrence, in_order, join, operands_of
from .mapped import Folding, fold, plan_folding, sums_by_sample
from .tangent import Tangent, push_forward

_run_program = torch.ops.fused_rnn.run_program.default
Extent = tuple[int, int, bool]  # steps, batch, and whether time runs in reverse
Needs = frozenset[int]  # operands, by number
_WORTH_ASKING = 2**26  # multiply-adds, against up to 40 µs for asked_for


class Hidden(NamedTuple):
    """The records, and their gradients. No user gets to see them, so their memory can be used again."""

    operands: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()


class Kernel:
    """A recurrence, with its program and its derivatives, each made when it is first wanted."""

    def __init__(
        self,
        recurrence: Recurrence,
        needs: Needs = frozenset(),
        record: Sequence[Node] = (),
        hidden: Hidden = Hidden(),  # noqa: B008
    ) -> None:
        self.recurrence, self.needs, self.record, self.hidden = recurrence, needs, record, hidden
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
    def reads_nothing(self) -> bool:
        return not operands_of(self.recurrence) and all(s.detail[1] for s, _ in self.recurrence.carries)

    @cached_property
    def weights(self) -> int:
        """The multiply-adds of one row's products."""
        products = [node for node in in_order(self.recurrence.roots()) if node.op == "product"]
        return sum(node.width * node.args[0].width for node in products)

    @cached_property
    def folded(self) -> tuple["Kernel", Folding]:
        folding = plan_folding(self.recurrence)
        return Kernel(folding.recurrence) if self.recurrence.sums else self, folding

    def recording(self, needs: Needs) -> "Kernel":
        """The same, with what those operands' gradients are computed from as one more output."""
        if needs not in self._recording:
            record, outputs = choose_record(self.recurrence, needs), self.recurrence.outputs
            longer = self.recurrence._replace(outputs=(*outputs, join(record))) if record else self.recurrence
            hidden = (
                self.hidden._replace(results=self.hidden.results | {len(outputs)}) if record else self.hidden
            )
            self._recording[needs] = Kernel(longer, needs, record, hidden)
        return self._recording[needs]

    def adjoint(self, needs: Needs, present: tuple[bool, ...]) -> tuple["Kernel", dict[int, int]]:
        """Where `present` says which results have a gradient. With it, the result for each operand."""
        if (needs, present) not in self._adjoints:
            recurrence, result_of = differentiate(self.recurrence, self.record, needs, present)
            operands = self.hidden.operands | {self.recurrence.operand_count}
            hidden = Hidden(operands, frozenset(result_of[i] for i in operands & result_of.keys()))
            self._adjoints[needs, present] = Kernel(recurrence, hidden=hidden), result_of
        return self._adjoints[needs, present]

    def tangent(self, tangents: Sequence[Tensor | None]) -> tuple["Kernel", Tangent]:
        moving = frozenset(index for index, tangent in enumerate(tangents) if tangent is not None)
        if moving not in self._tangents:
            tangent = push_forward(self.recurrence, moving)
            self._tangents[moving] = Kernel(tangent.recurrence), tangent
        return self._tangents[moving]

    def __call__(self, operands: Sequence[Any], extent: Extent, records: bool = True) -> list[Tensor]:
        """Operands are float32 or float64, and None where the recurrence has no use for them.

        Without `records`, a backward pass has to run the recurrence again first.
        """
        if is_direct(operands):
            return self._eagerly(operands, extent, records)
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
        unused = [None] * (self.recurrence.operand_count - len(operands))
        results = kernel._differentiably([*operands, *unused, *tangents], extent, records=False)
        return [results[index] for index in places.values], [results[index] for index in places.tangents]

    def _eagerly(self, operands: Sequence[Any], extent: Extent, records: bool) -> list[Tensor]:
        wanted = [i for i, t in enumerate(operands) if t is not None and t.requires_grad]
        if not (wanted and torch.is_grad_enabled()):
            return self.run(operands, extent)
        return self._through(_EagerRecur.apply, operands, extent, frozenset(wanted if records else ()))

    def _differentiably(self, operands: Sequence[Any], extent: Extent, records: bool) -> list[Tensor]:
        needs = frozenset(i for i, t in enumerate(operands) if torch.is_grad_enabled() and wants_gradient(t))
        if not needs and not _torch.is_transformed():
            return self.run(operands, extent)
        return self._through(partial(apply, _Recur), operands, extent, needs if records else frozenset())

    def _through(
        self, function: Any, operands: Sequence[Any], extent: Extent, recorded: Needs
    ) -> list[Tensor]:
        kernel = self.recording(recorded) if recorded else self
        present = [index for index, operand in enumerate(operands) if operand is not None]
        results = list(function(_Run(kernel, extent, present), *[operands[index] for index in present]))
        if kernel is not self and kernel.record:
            del results[len(self.recurrence.outputs)]
        return results

    def run(self, operands: Sequence[Any], extent: Extent) -> list[Tensor]:
        program = self.program
        given = [operands[index] for index in program.operands]
        # The dispatcher takes as long as a few steps.
        needs_op, arguments = is_watched(None), (*extent, self.hidden.results)
        if not needs_op and (results := _C.run_program(program.words, given, *arguments, False)):
            return results
        laid_out = [_laid_out(operands[index], index in program.matrices) for index in program.operands]
        results = None if needs_op else _C.run_program(program.words, laid_out, *arguments, True)
        return results or call_op(_run_program, program.words, laid_out, *extent)


# Steps that differ only in their batch have one recurrence.
kernel_of = lru_cache(maxsize=256)(Kernel)


def is_direct(tensors: Sequence[Tensor | None]) -> bool:
    """The usual call, which is quick to tell: plain CPU tensors, and nothing transforms or watches them."""
    return _torch.is_eager() and not is_watched(None) and _C.are_readable(tensors)


def _may_unpack_duals(operands: Sequence[Any]) -> bool:
    """Tangents are on top, and no backward pass can look for them among the saved tensors."""
    top = _torch.transforms()[-1:]
    if top == ["duals"]:
        return not (torch.is_grad_enabled() and any(map(wants_gradient, operands)))
    return top == ["jvp"]


def _laid_out(operand: Tensor, is_matrix: bool) -> Tensor:
    """Itself if its rows' elements are adjacent, or a matrix's columns'."""
    operand = torch.func.debug_unwrap(operand)  # from the wrapper of a transform that has ended
    if operand.data_ptr() == operand.storage_offset() * operand.itemsize:  # autograd's zeros have no memory
        return torch.zeros(check_storage(operand).shape, dtype=operand.dtype, device=operand.device)
    if operand.is_contiguous():
        return operand
    strides = operand.stride()
    if is_matrix:
        rows, width = operand.shape
        is_plain = strides[0] >= width if strides[1] == 1 else strides[0] == 1 and strides[1] >= rows
    else:
        is_plain = strides[-1] == 1
    return operand if is_plain else check_storage(operand).contiguous()


def _summed(gradient: Tensor, shape: torch.Size) -> Tensor:
    return gradient if gradient.shape == shape else gradient.sum_to_size(shape)


@dataclass
class _Run:
    """torch.func walks a Function's arguments several times, so only tensors are arguments of their own."""

    kernel: Kernel
    extent: Extent
    present: list[int]  # the operands that they are

    def in_places(self, values: Sequence[Any]) -> list[Any]:
        """One for each operand."""
        places = [None] * self.kernel.recurrence.operand_count
        for index, value in zip(self.present, values, strict=True):
            places[index] = value
        return places


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        run, *tensors = arguments
        return tuple(run.kernel.run(run.in_places(tensors), run.extent))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (run, *tensors), kernel = inputs, inputs[0].kernel
        ctx.run, ctx.shapes = run, [tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        if _torch.is_transformed():
            ctx.save_for_forward(*tensors)
        record = output[len(kernel.recurrence.outputs) - 1] if kernel.record else None
        if kernel.needs and kernel.needs.issuperset(compress(run.present, ctx.needs_input_grad[1:])):
            read = kernel.read_by_adjoints
            tensors = [t if index in read else None for index, t in zip(run.present, tensors, strict=True)]
        ctx.save_for_backward(*tensors, record)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        run, (*tensors, record), wanted = ctx.run, ctx.saved_tensors, ctx.needs_input_grad[1:]
        kernel, (steps, batch, reverse), operands = run.kernel, run.extent, run.in_places(tensors)
        is_worth_asking = torch.is_grad_enabled() or steps * batch * kernel.weights > _WORTH_ASKING
        if is_worth_asking and _torch.is_eager():
            wanted = asked_for(ctx, wanted, range(len(tensors)))
        needs = frozenset(compress(run.present, wanted))
        if not needs or all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(tensors))
        if not needs <= kernel.needs:
            last, kernel = len(kernel.recurrence.outputs), kernel.recording(needs)
            if kernel.record:
                record = kernel(operands, run.extent, records=False)[last]
                incoming = (*incoming[:last], None, *incoming[last:])
        adjoint, result_of = kernel.adjoint(needs, tuple(gradient is not None for gradient in incoming))
        if adjoint.reads_nothing:  # the gradients lead to no operand
            return (None,) * (1 + len(tensors))
        # torch.func asks for create_graph whether or not it will differentiate again.
        records = not _torch.is_transformed() or _torch.transforms().count("grad") > 1
        results = adjoint([*operands, record, *incoming], (steps, batch, not reverse), records)
        return None, *(
            _summed(results[result_of[index]], shape) if index in result_of else None
            for index, shape in zip(run.present, ctx.shapes, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operands, moves = map(ctx.run.in_places, (ctx.saved_tensors, tangents))
        return tuple(ctx.run.kernel.with_tangents(operands, moves, ctx.run.extent)[1])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        (run, *tensors), axes, count = arguments, in_dims[1:], info.batch_size
        kernel, (steps, batch, reverse), (unsummed, folding) = run.kernel, run.extent, run.kernel.folded
        given = list(zip(run.present, tensors, axes, strict=True))
        if any(axis is not None and index in folding.shared for index, _, axis in given):
            each = [[t] * count if axis is None else t.unbind(axis) for _, t, axis in given]
            runs = [kernel(run.in_places(own), run.extent, records=False) for own in zip(*each, strict=True)]
            return tuple(torch.stack(parts) for parts in zip(*runs, strict=True)), 0

        operands = run.in_places(
            [fold(t, axis, count, batch) if index in folding.by_row else t for index, t, axis in given]
        )
        results = unsummed(operands, (steps, count * batch, reverse), records=False)
        outputs, states = (
            results[: len(kernel.recurrence.outputs)],
            results[len(unsummed.recurrence.outputs) :],
        )
        sums = sums_by_sample(kernel.recurrence.sums, folding, operands, results, (steps, count, batch))
        by_row = [result.unflatten(-2, (count, batch)) for result in (*outputs, *states)]
        return (*by_row, *sums), (*[1] * len(outputs), *[0] * (len(states) + len(sums)))


class _EagerRecur(torch.autograd.Function):
    """The same outside torch.func, which needs setup_context. That style costs 20 µs more."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = _Recur.forward(*arguments)
        _Recur.setup_context(ctx, arguments, output)
        return output

    backward = staticmethod(_Recur.backward)
