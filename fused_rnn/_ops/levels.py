"""Takes a Function through the levels of grad and vmap as torch.func does, in a quarter of the time.

torch.func makes a class for each call, and walks its arguments as a pytree seven times. Here a Function's
first argument is no tensor and all the others are, and its results are a tuple of new tensors.
"""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .transforms import apply

_inner = _torch.FUNCTORCH


def apply_by_level(function: Any, settings: Any, *tensors: Tensor) -> Sequence[Tensor]:
    kinds = _torch.transforms()
    if _inner is None or (kinds and kinds[-1] not in _RULES):
        return apply(function, settings, *tensors)
    alive = list(map(_inner.unwrap_dead, tensors))
    if kinds:
        return _RULES[kinds[-1]](_inner.as_level(_inner.stack()[-1]), function, settings, alive)
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in alive)
    return (function.apply if is_recorded else function.forward)(settings, *alive)


def _through_grad(level: Any, function: Any, settings: Any, tensors: list[Tensor]) -> Sequence[Tensor]:
    number = level.level()
    below = [_inner.unwrap_grad(tensor, number) for tensor in tensors]
    with level.lower():
        results = apply_by_level(function, settings, *below)
    # What comes from outside the level is a constant in it.
    own = [_inner.wrap_grad(t, number) if t is inner else t for t, inner in zip(tensors, below, strict=True)]
    with _inner.allow_one_level():
        return _recorder(function).apply((settings, [_inner.wrap_grad(r, number) for r in results]), *own)


@cache
def _recorder(function: Any) -> Any:
    """Enters results that exist already in one level's graph."""

    def forward(ctx: Any, first: tuple[Any, list[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        settings, results = first
        function.setup_context(ctx, (settings, *tensors), results)
        return tuple(results)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (_inner.one_level_function,), methods)


def _through_vmap(level: Any, function: Any, settings: Any, tensors: list[Tensor]) -> Sequence[Tensor]:
    number, info = level.level(), SimpleNamespace(batch_size=level.batch_size())
    below, axes = zip(*[_inner.unwrap_mapped(tensor, number) for tensor in tensors], strict=True)
    with level.lower():
        if all(axis is None for axis in axes):
            return apply_by_level(function, settings, *below)
        results = zip(*function.vmap(info, (None, *axes), settings, *below), strict=True)
    return [result if axis is None else _inner.wrap_mapped(result, axis, number) for result, axis in results]


_RULES = {"grad": _through_grad, "vmap": _through_vmap}
