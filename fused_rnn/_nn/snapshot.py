"""Reads a module as the ops would be given it, for Stream, quantize and explain."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._ops.call import Call
from .._ops.checks import check_call
from .base import FusedModule
from .cells import FusedCell
from .convert import convert
from .layer_base import FusedLayer

# These derive a weight before each call, so the attribute may predate an optimizer step or a load.
_WeightHook = WeightNorm | SpectralNorm | BasePruningMethod


def describe(layer: Any) -> Call:
    """The layer's call on an empty batch, with its weights as eval mode has them now, checked."""
    if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        raise TypeError(f"expected an LSTM, GRU or RNN, or one of their cells, got {type(layer).__name__}")
    steps: tuple[int, ...]
    with _in_eval_mode(layer):
        for hook in list(_hooks(layer.register_forward_pre_hook).values()):
            if isinstance(hook, _WeightHook):
                hook(layer, ())
        layer = _as_ours(layer)
        layer._digest()
        if isinstance(layer, FusedCell):
            (weights, flags), zoneout, steps = layer._without_none(layer._read_weights()), 0.0, ()
        else:
            weights, flags, zoneout, steps = layer._read_weights(), layer._flags, layer.zoneout, (1,)
    input = torch.empty(*steps, 0, layer.input_size, dtype=weights[0].dtype, device=weights[0].device)
    call = Call(input, weights, layer._cell(), flags, zoneout=zoneout)
    check_call(call)
    return call


def what_a_call_adds(layer: Any) -> str:
    """What calling the layer would run besides the Call that `describe` gives, if anything."""
    ours = _as_ours(layer)
    for name in ("forward", "__call__"):
        owner = next(base for base in type(ours).__mro__ if name in vars(base))
        if name in vars(layer) or not (
            issubclass(owner, FusedModule) and owner.__module__.startswith("fused_rnn")
        ):
            return f"its own {name}"
    if isinstance(ours, FusedLayer) and ours._permutes():
        return "its own permute_hidden"
    if _hooks(layer.register_forward_hook):
        return "a forward hook"
    has_others = any(
        not isinstance(hook, _WeightHook) for hook in _hooks(layer.register_forward_pre_hook).values()
    )
    return "a forward pre-hook" if has_others else ""


def remove_weight_hooks(layer: nn.Module) -> None:
    """Leaves each weight that they derive as a plain parameter."""
    hooks = _hooks(layer.register_forward_pre_hook)
    for key, hook in list(hooks.items()):
        if isinstance(hook, SpectralNorm):  # it has state_dict hooks too
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, _WeightHook):
            hook.remove(layer)
            del hooks[key]


def _hooks(register: Any) -> dict[int, Any]:
    """Those that `register` has been given."""
    handle = register(lambda *_: None)
    handle.remove()
    return handle.hooks_dict_ref()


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
