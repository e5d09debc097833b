"""The ops' Python kernels: shape inference, and what runs when a graph or a subclass calls an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._export.onnx import is_onnx_export
from .._export.standard import run_standard_operators, why_no_kernels
from .._ops import axes, flops
from .._ops.call import Call, call_of_op
from .._ops.checks import check_call
from .._ops.dtypes import under_autocast, without_autocast
from .._ops.kernels import backward_op, forward_op
from .._ops.schema import BY_ROW, MOST_STATES, RETURN_STATES, SAVE, SINGLE_STEP
from . import vmap
from .autograd import run_kernels
from .router import choose_route, run_op
from .saved import saved_bytes


def _forward_shapes(*arguments: Any, **named: Any) -> list[Tensor]:
    call = call_of_op(*arguments, **named)
    check_call(call)
    if call.batch_sizes is None:
        steps, batch = axes.steps_and_batch(call)
        tokens, leading = steps * batch, [steps, batch]
    else:
        steps, batch, tokens = call.batch_sizes.shape[0], _batch(call), call.input.shape[0]
        leading = [tokens]
    widths, count = call.state_widths(), call.layers() * call.directions()
    shapes = [[*leading, call.directions() * widths[0]], *([count, batch, width] for width in widths)]
    if call.flags & SINGLE_STEP:
        shapes = [[batch, width] for width in widths]
    if call.flags & RETURN_STATES:
        shapes += [[steps, count, batch, width] for width in widths]
    results = _fresh(axes.in_callers_axes(call, [call.input.new_empty(shape) for shape in shapes]))
    if call.flags & SAVE:
        results.append(call.input.new_empty(saved_bytes(call, batch, tokens), dtype=torch.uint8))
    return results


def _fresh(views: list[Tensor]) -> list[Tensor]:
    return [view.new_empty_strided(view.shape, view.stride()) for view in views]


def _batch(call: Call) -> Any:
    if call.batch_sizes is None:
        return axes.steps_and_batch(call)[1]
    if call.state[0] is not None:
        return call.state[0].shape[1]
    if type(call.batch_sizes) is not Tensor:
        return torch.library.get_ctx().new_dynamic_size(min=1)
    return int(call.batch_sizes[0])  # beside data on the meta device


def _backward_shapes(
    input: Tensor, weights: Sequence[Tensor], cell: int, flags: int, *rest: Any
) -> list[Tensor]:
    call, needs = Call(input, weights, cell, flags, rest[:MOST_STATES], rest[MOST_STATES]), rest[-1]
    swapped, real = axes.is_batch_first(call), torch.promote_types(input.dtype, torch.float32)
    time_major = input.new_empty(axes.to_time_major(input, False, swapped).shape)
    gradients: list[Any] = _fresh([axes.from_time_major(time_major, False, swapped)])
    gradients += [None if part is None else part.new_empty(part.shape) for part in call.state]
    rows = [_batch(call)] if flags & BY_ROW else []
    gradients += [weight.new_empty([*rows, *weight.shape], dtype=real) for weight in weights]
    return [gradient for gradient, need in zip(gradients, needs, strict=True) if need]


def _differentiable_forward(*arguments: Any) -> Sequence[Tensor]:
    """Not `register_autograd`, which gives silent zeros under forward-mode AD.

    A graph need not ask for `saved`: it is added here, so a program exported under no_grad can be trained.
    """
    call = call_of_op(*arguments)
    route = run_standard_operators if is_onnx_export() else choose_route(call, in_dispatcher=True)
    return run_kernels(call) if route in (run_op, run_kernels) else _with_saved(call, route(call))


def _forward_without_kernels(*arguments: Any) -> Sequence[Tensor]:
    call = call_of_op(*arguments)
    if not why_no_kernels(call.input.device):
        raise NotImplementedError("fused_rnn::forward takes only dense tensors, all on one device")
    return _with_saved(call, run_standard_operators(call))


def _with_saved(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    if not call.flags & SAVE:
        return results
    return [*results, torch.empty(0, dtype=torch.uint8, device=call.input.device)]


def _autocast_forward(*arguments: Any) -> Sequence[Tensor]:
    call = under_autocast(call_of_op(*arguments))
    return without_autocast(call.input.device.type, forward_op, *call.op_arguments())


_library = torch.library.Library("fused_rnn", "FRAGMENT")
torch.library.register_fake(forward_op, _forward_shapes, lib=_library)
torch.library.register_fake(backward_op, _backward_shapes, lib=_library)
torch.library.register_vmap(forward_op, vmap.map_forward, lib=_library)
_library.impl("forward", _differentiable_forward, "Autograd")
_library.impl("forward", _forward_without_kernels, "CompositeExplicitAutograd")
_library.impl("forward", _autocast_forward, "AutocastCPU")
_library.impl("forward", _autocast_forward, "AutocastCUDA")
flops.register_if_quick()
