"""What FlopCounterMode counts for the layers' ops: their matrix products, padding included."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from .call import FIRST_WEIGHT, Call
from .schema import RECOMPUTE

_Shape = Sequence[int]


def _products(input: _Shape, weights: Sequence[_Shape]) -> list[int]:
    """Each weight's, in one pass."""
    return [2 * math.prod(input[:-1]) * math.prod(shape) if len(shape) == 2 else 0 for shape in weights]


def _forward(input: _Shape, weights: Sequence[_Shape], *rest: Any, **named: Any) -> int:
    return sum(_products(input, weights))


def _backward(input: Any, weights: Any, cell: int, flags: int, *rest: Any, **named: Any) -> int:
    call, needs, products = Call(input, weights, cell, flags), rest[-1], _products(input, weights)
    per_layer = len(weights) // call.layers()
    lowest = max([*needs, 1].index(1) - FIRST_WEIGHT, 0) // per_layer  # the layers below it do not run
    total = 0
    for index, (stem, flops) in enumerate(zip(call.stems(), products, strict=True)):
        layer = index // per_layer
        passes_back = stem != "weight_ih" or layer > lowest or needs[0]
        passes = bool(passes_back) + needs[FIRST_WEIGHT + index] + bool(flags & RECOMPUTE)
        total += flops * passes if layer >= lowest else 0
    return total


def register_if_quick() -> None:
    """The counter's module imports Triton, which is slow, and on a GPU's build warns if that is missing."""
    if "torch.utils.flop_counter" in sys.modules or _lacks_triton():
        _register()


@cache
def _lacks_triton() -> bool:
    is_for_gpu = any(getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu"))
    return not is_for_gpu and "triton" not in sys.modules and find_spec("triton") is None


@cache
def _register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.fused_rnn.forward)(_forward)
    register_flop_formula(torch.ops.fused_rnn.backward)(_backward)
