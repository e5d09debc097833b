"""Where an autograd.Function with its own rules is right under torch.func and forward-mode AD."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from .. import _torch
from .checks import have_storage


def rules_apply(tensors: Iterable[Tensor | None]) -> bool:
    """Nothing records the call, each transform has a rule, and ordinary values lie under the wrappers."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _torch.is_making_graph():
        return False
    kinds = _torch.transforms()
    # A Function's jvp runs with forward-mode AD off, so a second jvp around it may miss what it computes.
    if not set(kinds) <= {"duals", "vmap", "grad", "jvp"} or kinds.count("jvp") > 1:
        return False
    inner = [debug_unwrap(tensor) for tensor in tensors if tensor is not None]
    return all(map(_is_ordinary, inner)) and have_storage(inner)


def _is_ordinary(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_meta and tensor.numel() > 0


def wants_gradient(tensor: Tensor | None) -> bool:
    """At any level. vmap's and jvp's wrappers hide that of what they wrap."""
    return tensor is not None and any(level.requires_grad for level in _levels(tensor))


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    while (inner := debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := inner)


def apply(function: Any, *arguments: Any) -> Sequence[Tensor]:
    """torch.func turns gradients on for the levels below its own, even inside the user's no_grad."""
    results = function.apply(*arguments)
    if torch.is_grad_enabled():
        return results
    return [result.clone() if wants_gradient(result) else result for result in results]
