"""What PyTorch is doing around a call. The private names read here are pinned by tests/test_func.py."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_functorch_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
has_function_mode = torch._C._is_torch_function_mode_enabled
any_autocast = torch._C._is_any_autocast_enabled


def is_transformed() -> bool:
    """Under a torch.func transform or forward-mode AD."""
    return _functorch_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Nothing transforms or records the call, so tensors hold values."""
    return not (is_compiling() or _functorch_active() or forward_ad._current_level >= 0 or is_jit_tracing())


def _run_by_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    # What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_by_dynamo
def is_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


@_run_by_dynamo
def allows_tf32() -> bool:
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on the input's device, if it is on there."""
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Casts as autocast does: float64 and what is not floating stay."""
    if dtype is None:
        return tensors
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


@contextmanager
def jit_tracing_paused() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
