"""The native ops behind one autograd Function, for eager calls and for captured graphs alike."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from . import _modes, _native, _schema, reference
from ._modes import count_dispatch_modes, has_function_mode
from ._schema import Call

forward_op = torch.ops.fused_rnn.forward.default
backward_op = torch.ops.fused_rnn.backward.default
_forward_directly = _native._C.forward_directly
_backward_directly = _native._C.backward_directly
_forward_rounding = _native._C.forward_rounding
_backward_rounding = _native._C.backward_rounding
_below_autograd = torch._C._AutoDispatchBelowAutograd
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # a tensor that has outlived its torch.func transform
_is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def is_watched() -> bool:
    """The dispatcher costs more than a small step, so only modes and the profiler get it."""
    return has_function_mode() or count_dispatch_modes() > 0 or profiler._is_profiler_enabled


def run_kernels(*arguments: Any) -> list[Tensor]:
    """The forward op below autograd, whose kernel is Python and so is slow."""
    if not is_watched() and (results := _forward_directly(*arguments)):
        return results
    with _below_autograd():
        return _call_op(forward_op, *arguments)


def run_cast_kernels(
    dtype: torch.dtype, input: Tensor, weights: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    """Under autocast. A cast takes longer than a step, so the kernels round as they read, if they can."""
    if not is_watched() and (results := _forward_rounding(input, weights, *rest)):
        return results
    return run_kernels(input, _modes.autocast(weights, dtype), *rest)


def _call_op(op: Any, *arguments: Any) -> list[Tensor]:
    """The stable ABI loses an exception's type, and users catch this one to shrink their batch."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        if str(error).startswith("fused_rnn: CUDA out of memory"):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def needs_gradient(input: Tensor, weights: Sequence[Tensor], h0: Tensor | None, c0: Tensor | None) -> bool:
    return torch._C._any_requires_grad(input, h0, c0, *weights)


def run_with_gradients(
    input: Tensor,
    weights: Sequence[Tensor],
    cell: int,
    flags: int,
    h0: Tensor | None,
    c0: Tensor | None,
    sequence: tuple[Any, ...],
    autocast_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """`sequence` holds the op's arguments after c0. Never called under torch.func."""
    # Function.apply less its Python wrapper, which takes 2 µs to do only this unwrapping.
    return _apply(
        (cell, flags, sequence, autocast_dtype),
        _unwrap_if_dead(input),
        None if h0 is None else _unwrap_if_dead(h0),
        None if c0 is None else _unwrap_if_dead(c0),
        *map(_unwrap_if_dead, weights),
    )


class FusedStack(torch.autograd.Function):
    """Weights are cast in here, so that under autocast their gradients are never rounded to 16 bits.

    The style is forward(ctx, ...), since setup_context costs 16 µs more.
    """

    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[Any, ...],
        input: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        cell, flags, sequence, dtype = settings
        arguments: Any = input, weights, cell, flags | _schema.SAVE, h0, c0, *sequence
        results = run_kernels(*arguments) if dtype is None else run_cast_kernels(dtype, *arguments)
        saved = results[-1] if flags & _schema.SAVE else results.pop()
        sequence += _NO_SEQUENCE[len(sequence) :]
        ctx.save_for_backward(saved, *sequence[:-1], input, h0, c0, *weights)
        ctx.settings = cell, flags, sequence[-1], dtype
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_modes.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        cell, flags, zoneout, dtype = ctx.settings
        saved, batch_sizes, lengths, reset, mask, seeds, input, h0, c0, *weights = ctx.saved_tensors
        call = Call(input, weights, cell, flags, h0, c0, batch_sizes, lengths, reset, mask, seeds, zoneout)
        needs = ctx.needs_input_grad[1:]
        if flags & _schema.SAVE:
            incoming = incoming[:-1]
        unfused = _must_be_differentiable(incoming)
        if _modes.is_plain(input) and (unfused or input.numel() * weights[0].shape[0] > _WORTH_ASKING):
            needs = _asked_for(ctx, needs, (input, h0, c0, *weights))
            if not any(needs):
                return (None,) * (1 + len(needs))
        if unfused:
            gradients = iter(_reference_gradients(call, dtype, incoming, needs))
        else:
            gradients = iter(_fused_gradients(call, dtype, saved, incoming, needs))
        return None, *[next(gradients) if need else None for need in needs]


_apply: Any = super(torch.autograd.Function, FusedStack).apply  # type: ignore[misc]
_NO_SEQUENCE = (None, None, None, None, None, 0.0)
_WORTH_ASKING = 2**23  # multiply-adds in the first input product, against up to 10 µs for _asked_for


def _asked_for(ctx: Any, needs: Sequence[bool], operands: Sequence[Tensor | None]) -> list[bool]:
    """`needs`, less what this backward pass would discard: autograd.grad(y, x) wants no weight's gradient."""
    asked = list(needs)
    present = [index for index, operand in enumerate(operands) if operand is not None]
    # The engine answers for a leaf that autograd.grad does want by raising, which is slow: once is enough.
    with suppress(RuntimeError):
        for index, (node, _) in zip(reversed(present), reversed(ctx.next_functions), strict=True):
            asked[index] = needs[index] and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    return asked


def _must_be_differentiable(incoming: Sequence[Tensor | None]) -> bool:
    """create_graph=True, or gradients that are batched or carry tangents."""
    if torch.is_grad_enabled() or _modes.is_transformed():
        return True
    return not _modes.is_compiling() and any(g is not None and _is_batched_gradient(g) for g in incoming)


def _fused_gradients(
    call: Call,
    dtype: torch.dtype | None,
    saved: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor]:
    slots = [None, *incoming] if call.flags & _schema.SINGLE_STEP else list(incoming)
    if call.cell != _schema.LSTM:
        slots.insert(2, None)  # c_n
    slots += [None] * (5 - len(slots))
    rest = call.cell, call.flags | _schema.SAVE, *call[4:], saved, *slots
    is_direct = not is_watched()
    if dtype and is_direct and (gradients := _backward_rounding(call.input, call.weights, *rest, needs)):
        return gradients
    arguments = call.input, _modes.autocast(call.weights, dtype), *rest
    if is_direct and (gradients := _backward_directly(*arguments, needs)):
        return gradients
    return _call_op(backward_op, *arguments, list(map(int, needs)))


def _reference_gradients(
    call: Call, dtype: torch.dtype | None, incoming: Sequence[Tensor | None], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        operands: list[Any] = [call.input, call.h0, call.c0, *call.weights]
        operands = [_alias(t) if need else t for t, need in zip(operands, needs, strict=True)]
        input, h0, c0, *weights = operands
        results = reference._stack(
            call._replace(input=input, weights=_modes.autocast(weights, dtype), h0=h0, c0=c0)
        )
    used = [(r, g) for r, g in zip(results, incoming, strict=True) if g is not None and r.requires_grad]
    wanted = [operand for operand, need in zip(operands, needs, strict=True) if need]
    if not used:
        return [None] * len(wanted)
    outputs, gradients = zip(*used, strict=True)
    return torch.autograd.grad(outputs, wanted, gradients, create_graph=create_graph, materialize_grads=True)


def _alias(operand: Tensor) -> Tensor:
    """So that an operand which is tied to another, or computed from it, is not counted twice."""
    alias = operand.view_as(operand)
    return alias if alias.requires_grad else alias.requires_grad_()  # detach_() may have come since
