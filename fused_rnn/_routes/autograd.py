"""The kernels behind one autograd Function, for eager calls and for captured graphs alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .. import _torch, reference
from .._ops import axes, kernels
from .._ops.asked import asked_for
from .._ops.call import FIRST_WEIGHT, Call, in_slots
from .._ops.checks import autocast_dtype, check_call, check_storage, have_storage, holds_values
from .._ops.dtypes import autocast
from .._ops.schema import CELLS, SAVE, SINGLE_STEP
from .._ops.transforms import rules_apply
from .._scan.layers import run_differentiably
from .._torch import may_autocast
from .saved import Parts, put_together, take_apart


def run_kernels(call: Call) -> Sequence[Tensor]:
    """With autocast and gradients. Never under torch.func."""
    given = call.input
    dtype = autocast_dtype(given) if may_autocast() else None
    if dtype is not None:
        call = call._replace(input=autocast([given], dtype)[0])
    if not (is_grad_enabled() and needs_gradient(call)):
        return kernels.forward(call, dtype, 0)
    input, state, weights = call.input, call.state, call.weights
    if not is_compiling():
        # torch.nn keeps the input and the state only for the weights' gradients.
        is_kept = weights[0].requires_grad and weights[1].requires_grad
        if input is given:
            input = _safe_to_save(input, is_kept, axes.is_batch_first(call))
        state = tuple([part if part is None else _safe_to_save(part, is_kept, False) for part in state])
    return FusedStack.apply(call, dtype, input, *in_slots(state), *weights)


def needs_gradient(call: Call) -> bool:
    return call.weights[0].requires_grad or any(t is not None and t.requires_grad for t in call.operands())


def _safe_to_save(tensor: Tensor, is_kept: bool, batch_first: bool) -> Tensor:
    """Itself where autograd would catch an edit and torch.nn refuses one too. Otherwise a copy."""
    try:
        is_torch_s = tensor.untyped_storage().resizable()  # else NumPy's, or shared, and edits leave no trace
    except NotImplementedError:  # it has outlived its torch.func transform
        is_torch_s = False
    is_dense = (axes.to_time_major(tensor, False, True) if batch_first else tensor).is_contiguous()
    is_safe = is_kept and is_torch_s and is_dense and not tensor.is_inference()
    return tensor if is_safe else check_storage(tensor).clone()


class FusedStack(torch.autograd.Function):
    """Weights are cast in here, so that under autocast their gradients are never rounded to 16 bits.

    The style is forward(ctx, ...), since setup_context costs 16 µs more.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, dtype: torch.dtype | None, *operands: Any) -> tuple[Tensor, ...]:
        """`operands` are the call's, or copies of them."""
        results = kernels.forward(call, dtype, SAVE)
        _, _, cell, flags, _, batch_sizes, lengths, reset, *noise = call
        if batch_sizes is not None or lengths is not None or reset is not None:
            # Integers are kept from the caller's edits, and from saved-tensor hooks, which expect floats.
            batch_sizes, lengths, reset = (
                t if t is None else t.clone() for t in (batch_sizes, lengths, reset)
            )
        saved, exact = [results[-1] if flags & SAVE else results.pop()], None
        if _torch.hooks_may_alter_saved_tensors() and holds_values(saved[0]):
            saved, exact = take_apart(call, saved[0])
        ctx.settings = cell, flags, dtype, exact, (batch_sizes, lengths, reset, *noise)
        ctx.run_backward = kernels.backward  # private training puts its own here
        ctx.save_for_backward(*operands, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_torch.compiled_only_inline
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        cell, flags, dtype, exact, sequence = ctx.settings
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        weights, saved = tensors[FIRST_WEIGHT : len(needs)], tensors[len(needs) :]
        call = Call(tensors[0], weights, cell, flags | SAVE, tensors[1:FIRST_WEIGHT], *sequence)
        if flags & SAVE:
            incoming = incoming[:-1]
        by_equations = _must_be_differentiable(incoming)
        if (by_equations or _is_worth_asking(call)) and holds_values(call.input):
            needs = asked_for(ctx, needs, [i for i, t in enumerate(call.operands()) if t is not None])
            if not any(needs):
                return (None,) * (2 + len(needs))
        if by_equations:
            gradients = iter(_gradients_by_equations(call, dtype, incoming, needs))
        else:
            whole = saved[0] if exact is None else put_together(call, Parts(list(saved), exact))
            gradients = iter(ctx.run_backward(call, dtype, whole, in_op_slots(call, incoming), needs))
        return None, None, *[next(gradients) if need else None for need in needs]


def in_op_slots(call: Call, incoming: tuple[Any, ...]) -> tuple[Any, ...]:
    """The gradients of the output, the final states and their histories."""
    if call.flags & SINGLE_STEP:
        incoming = (None, *incoming)
    end = 1 + CELLS[call.cell].states
    return incoming[0], *in_slots(incoming[1:end]), *in_slots(incoming[end:])


def _is_worth_asking(call: Call) -> bool:
    """Multiply-adds in the first input product, against up to 10 µs for asked_for."""
    return type(count := call.input.numel() * call.weights[0].shape[0]) is int and count > 2**23


def _must_be_differentiable(incoming: Sequence[Tensor | None]) -> bool:
    """create_graph=True, or gradients that carry tangents or are batched, and so have no storage."""
    return is_grad_enabled() or _torch.is_transformed() or not (is_compiling() or have_storage(incoming))


def _gradients_by_equations(
    call: Call, dtype: torch.dtype | None, incoming: Sequence[Tensor | None], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    create_graph, given = is_grad_enabled(), call.operands()
    with torch.enable_grad():
        # Those that a later pass may want too, since asked_for is slow for leaves.
        aliased = [need or (t is not None and t.requires_grad) for t, need in zip(given, needs, strict=True)]
        operands = [_alias(t) if alias else t for t, alias in zip(given, aliased, strict=True)]
        call = call.with_operands(operands)
        call = call._replace(weights=autocast(call.weights, dtype))
        check_call(call)  # a storage may have been freed since the forward pass
        is_fusable = rules_apply(incoming)  # is_grads_batched has a vmap of its own, which takes no rules
        results = run_differentiably(call) if is_fusable else axes.run_time_major(reference._stack, call)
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
