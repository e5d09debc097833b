"""Reads a module as the ops would be given it, for Stream and explain."""

import copy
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
    """The layer's call on an empty batch, with its weights as they are now, checked."""
    if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        raise TypeError(f"expected an LSTM, GRU or RNN, or one of their cells, got {type(layer).__name__}")
    # These derive a weight before each call, so the attribute may predate an optimizer step or a load.
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            hook(layer, ())
    if type(layer).__module__ == nn.LSTM.__module__:
        layer = convert(copy.copy(layer))

    steps: tuple[int, ...]
    if isinstance(layer, FusedCell):
        (weights, flags), zoneout, steps = layer._operands(), 0.0, ()
    elif isinstance(layer, FusedLayer):
        weights, flags, zoneout, steps = layer._read_weights(), layer._flags, layer.zoneout, (1,)
    else:
        raise TypeError(f"{type(layer).__name__} is not one of fused_rnn's classes; see fused_rnn.convert")
    input = torch.empty(*steps, 0, layer.input_size, dtype=weights[0].dtype, device=weights[0].device)
    call = Call(input, weights, layer._cell(), flags, zoneout=zoneout)
    _checks.check_call(call)
    return call
