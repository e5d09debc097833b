"""What PyTorch is doing around a call. tests/integration/test_func.py pins the private names read here."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

_Function = TypeVar("_Function", bound=Callable[..., Any])

_functorch_active = torch._C._are_functorch_transforms_active
has_function_mode = torch._C._is_torch_function_mode_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
is_jit_tracing = torch.jit.is_tracing  # slower, but Dynamo knows it
any_autocast = torch._C._is_any_autocast_enabled


def is_transformed() -> bool:
    """Under a torch.func transform or forward-mode AD."""
    return _functorch_active() or forward_ad._current_level >= 0


def is_only_mapped() -> bool:
    """Under vmap, once or nested, and nothing else."""
    if is_compiling() or not _functorch_active() or forward_ad._current_level >= 0:
        return False
    functorch = torch._C._functorch
    return all(level.key() == functorch.TransformType.Vmap for level in functorch.get_interpreter_stack())


def is_eager() -> bool:
    """Nothing transforms or records the call, so tensors hold values."""
    return not (is_compiling() or _functorch_active() or forward_ad._current_level >= 0 or _jit_tracing())


def is_plain(tensor: Tensor) -> bool:
    """An ordinary tensor in an eager call, not one that stands in for it in a trace."""
    return is_eager() and type(tensor) in (Tensor, Parameter) and not tensor.is_meta


def compiled_only_inline(function: _Function) -> _Function:
    """Dynamo may trace through `function`, but after a graph break it and all it calls run eagerly.

    Otherwise each helper would be compiled on its own, and again for every layer's shapes.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _run_by_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    # What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_by_dynamo
def is_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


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
