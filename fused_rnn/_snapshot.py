"""Reads a module as the ops would be given it, for Stream and explain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from . import _checks
from ._cells import FusedCell
from ._convert import convert
from ._layers import FusedLayer
from ._schema import Call


def describe(layer: Any) -> Call:
    """The layer's call on an empty batch, with its weights as eval mode has them now, checked."""
    if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        raise TypeError(f"expected an LSTM, GRU or RNN, or one of their cells, got {type(layer).__name__}")
    steps: tuple[int, ...]
    with _in_eval_mode(layer):
        # These derive a weight before each call, so the attribute may predate an optimizer step or a load.
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                hook(layer, ())
        layer = _as_ours(layer)
        if isinstance(layer, FusedCell):
            (weights, flags), zoneout, steps = layer._without_none(layer._read_weights()), 0.0, ()
        else:
            weights, flags, zoneout, steps = layer._read_weights(), layer._flags, layer.zoneout, (1,)
    input = torch.empty(*steps, 0, layer.input_size, dtype=weights[0].dtype, device=weights[0].device)
    call = Call(input, weights, layer._cell(), flags, zoneout=zoneout)
    _checks.check_call(call)
    return call


@contextmanager
def _in_eval_mode(layer: nn.Module) -> Iterator[None]:
    """In training, a derived weight may be drawn at random, or advance a buffer as spectral norm does."""
    training = [module for module in layer.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _as_ours(layer: nn.Module) -> FusedCell | FusedLayer:
    if not isinstance(layer, FusedCell | FusedLayer):
        twin = object.__new__(type(layer))  # copy.copy refuses a parametrized module
        twin.__dict__.update(layer.__dict__)
        layer = convert(twin)
    if not isinstance(layer, FusedCell | FusedLayer):
        raise TypeError(
            f"{type(layer).__name__} is a subclass of torch.nn's class, and may compute something else: "
            "derive it from fused_rnn's instead"
        )
    return layer
