"""The route of a call whose matrices are PackedWeights. They are not tensors, so it can use no op."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

from .._native import _C
from .._ops import kernels
from .._ops.call import Call
from .._ops.checks import autocast_dtype, check_call, check_storage, is_recorded
from .._ops.packed import NO_GRADIENTS, as_tensor
from .._torch import is_transformed, is_watched
from .autograd import needs_gradient


def run_quantized(call: Call) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        return torch.compiler.disable(run_quantized, reason="quantized layers run between graphs")(call)
    if (is_watched(call.input) or is_tracing() or is_transformed()) and is_recorded():
        raise RuntimeError("a quantized layer cannot be traced, exported or transformed: use the float one")
    try:
        results = _C.forward(call, False, 0)
    except RuntimeError:
        results = None
    results = results or _convert_and_run(call)
    if is_grad_enabled() and needs_gradient(call):
        tensors = [operand for operand in call.operands() if isinstance(operand, Tensor)]
        return _RefuseGradients.apply(results, *tensors)
    return results


@torch.no_grad()
def _convert_and_run(call: Call) -> list[Tensor]:
    """For what the kernels cannot take as it is: says what is wrong with it, or converts it."""

    def plain(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        is_cast = autocast_dtype(tensor) is not None and tensor.dtype in (torch.bfloat16, torch.float16)
        fresh = torch.empty(
            tensor.shape, dtype=torch.float32 if is_cast else tensor.dtype, device=tensor.device
        )
        return fresh.copy_(check_storage(tensor).to_dense()).as_subclass(Tensor)

    call = Call(*map(plain, call)).map_state(plain)._replace(weights=list(map(plain, call.weights)))
    check_call(call)
    for part in call.state:
        if part.dtype != torch.float32:
            raise RuntimeError(f"a quantized layer's state must be float32, got {part.dtype}")
    if results := _C.forward(call, False, 0):
        return results
    if call.input.numel():
        raise RuntimeError("a quantized layer takes only plain CPU tensors")
    return kernels.forward(call._replace(weights=list(map(as_tensor, call.weights))), None, 0)


class _RefuseGradients(torch.autograd.Function):
    """Otherwise the layers below would silently get none."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        raise RuntimeError(NO_GRADIENTS)
