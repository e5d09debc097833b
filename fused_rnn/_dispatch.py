"""The ops' Python kernels: shape inference, and what runs when a compiled or exported graph calls an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from . import _checks, _modes, _native, _onnx, _schema, _vmap, reference
from ._autograd import backward_op, forward_op, needs_gradient, run_kernels, run_with_gradients
from ._schema import Call

_library = torch.library.Library("fused_rnn", "FRAGMENT")


def _forward_shapes(*arguments: Any, **named: Any) -> list[Tensor]:
    call = Call(*arguments, **named)
    _checks.check_call(call)
    input, single_step = call.input, call.flags & _schema.SINGLE_STEP
    if call.batch_sizes is not None:
        tokens, steps, batch = input.shape[0], call.batch_sizes.shape[0], _packed_batch(call)
    else:
        steps, batch = (1, input.shape[0]) if single_step else input.shape[:2]
        tokens = steps * batch
    widths = [call.output_size(), call.hidden_size()] if call.cell == _schema.LSTM else [call.output_size()]
    count = call.layers() * call.directions()

    shapes: list[tuple[int, ...]]
    if single_step:
        shapes = [(batch, width) for width in widths]
    else:
        shapes = [(*input.shape[:-1], call.directions() * call.output_size())]
        shapes += [(count, batch, width) for width in widths]
    if call.flags & _schema.RETURN_STATES:
        shapes += [(steps, count, batch, width) for width in widths]
    results = [input.new_empty(shape) for shape in shapes]
    if call.flags & _schema.SAVE:
        sizes = call.layers(), int(call.weights[0].shape[1]), int(call.hidden_size()), int(call.output_size())
        per_token, per_row = _native.saved_bytes(call.cell, call.flags, input.dtype, input.is_cuda, *sizes)
        checkpoints = (steps + _schema.CHECKPOINT_STEPS - 1) // _schema.CHECKPOINT_STEPS
        results.append(input.new_empty(tokens * per_token + checkpoints * batch * per_row, dtype=torch.uint8))
    return results


def _packed_batch(call: Call) -> Any:
    assert call.batch_sizes is not None
    if call.h0 is not None:
        return call.h0.shape[1]
    if isinstance(call.batch_sizes, FakeTensor):
        return torch.library.get_ctx().new_dynamic_size(min=1)
    return int(call.batch_sizes[0])  # beside data on the meta device


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    call, needs = Call(*arguments[: len(Call._fields)]), arguments[-1]
    real = torch.promote_types(call.input.dtype, torch.float32)
    operands: list[Any] = [call.input, call.h0, call.c0, *call.weights]
    return [
        operand.new_empty(operand.shape, dtype=operand.dtype if index < 3 else real)
        for index, operand in enumerate(operands)
        if needs[index]
    ]


def _differentiable_forward(*arguments: Any) -> Sequence[Tensor]:
    """Not `register_autograd`, which gives silent zeros under forward-mode AD.

    A graph need not ask for `saved`: it is added here, so a program exported under no_grad can be trained.
    """
    call = Call(*arguments)
    if _modes.is_onnx_export():
        return _with_saved(call, _onnx.run_stack(call))
    if _modes.is_transformed():
        _checks.check_call(call)
        return _with_saved(call, reference._stack(call))
    sequence = arguments[6:]  # the dispatcher drops trailing defaults, and a short call is quicker
    if torch.is_grad_enabled() and needs_gradient(call.input, call.weights, call.h0, call.c0):
        return run_with_gradients(*call[:6], sequence)
    return run_kernels(*call[:6], *sequence)


def _with_saved(call: Call, results: Sequence[Tensor]) -> Sequence[Tensor]:
    if not call.flags & _schema.SAVE:
        return results
    return [*results, torch.empty(0, dtype=torch.uint8, device=call.input.device)]


def _autocast_forward(*arguments: Any) -> Sequence[Tensor]:
    call = _checks.settle_dtypes(Call(*arguments))
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return forward_op(*call)


_AUTOCAST_KEYS = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU).add(torch.DispatchKey.AutocastCUDA)

torch.library.register_fake(forward_op, _forward_shapes, lib=_library)
torch.library.register_fake(backward_op, _backward_shapes, lib=_library)
_library.impl("forward", _differentiable_forward, "Autograd")
torch.library.register_vmap(forward_op, _vmap.map_forward, lib=_library)
_library.impl("forward", _autocast_forward, "AutocastCPU")
_library.impl("forward", _autocast_forward, "AutocastCUDA")
