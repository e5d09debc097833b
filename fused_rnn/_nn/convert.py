"""Swaps torch.nn's recurrent classes for ours, and back.

Only a module's class changes. It stays the same object, so its parameters, ties, hooks, parametrizations,
training mode and every outside reference to it stay as they are.
"""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._ops.options import OPTIONS
from .._torch import hand_back_list
from .base import FusedModule
from .cells import GRUCell, LSTMCell, RNNCell
from .layers import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: _Model) -> _Model:
    """Makes every torch.nn LSTM, GRU, RNN and cell in `model` a fused one, in place, and returns `model`.

    `model` may itself be such a layer. Subclasses of torch.nn's classes and scripted layers are left alone,
    with a warning: `enable` reaches those.
    """
    matches = _matches(model, _OURS)
    for path, module, ours in matches:
        if taken := [name for name in ours._options if hasattr(module, name)]:
            raise ValueError(
                f"cannot convert {path or 'the layer'}: its attribute {taken[0]} has the name of an option"
            )
    _warn_of_skipped(model)
    for _, module, ours in matches:
        _set_class(module, ours)
        module.__dict__.update({name: OPTIONS[name].default for name in module._options})
        module._adopt()
    return model


def revert(model: _Model) -> _Model:
    """The reverse of `convert`. Raises ValueError, changing nothing, for an option that torch.nn lacks."""
    matches = _matches(model, _THEIRS)
    for path, module, theirs in matches:
        if options := module._changed_options():
            listed = ", ".join(f"{name}={value}" for name, value in options.items())
            raise ValueError(
                f"cannot revert {path or 'the layer'}: torch.nn.{theirs.__name__} lacks {listed}"
            )
    for _, module, theirs in matches:
        for name in (*module._options, *module._derived, "_activations", "_opacus_hooks", "__overloads__"):
            module.__dict__.pop(name, None)
        _set_class(module, theirs)
        if isinstance(module, nn.RNNBase):
            hand_back_list(module)
    return model


def _warn_of_skipped(model: nn.Module) -> None:
    skipped: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if kind := why_skipped(module):
            skipped.setdefault(kind, []).append(path or "the layer")
    for kind, paths in skipped.items():
        warnings.warn(
            f"fused_rnn.convert skips {kind}: {', '.join(paths)}. "
            "Call fused_rnn.enable() to run it on the fused kernels.",
            stacklevel=3,
        )


def why_skipped(module: nn.Module) -> str:
    """Empty unless the module runs torch's recurrent kernels and its class cannot be swapped."""
    if isinstance(module, torch.jit.ScriptModule):
        name = getattr(module, "original_name", None)
        return f"a TorchScript {name}" if any(name == theirs.__name__ for theirs in _OURS) else ""
    cls = parametrize.type_before_parametrizations(module)
    if cls in _OURS or isinstance(module, FusedModule):
        return ""
    bases = [theirs.__name__ for theirs in _OURS if isinstance(module, theirs)]
    return f"{cls.__name__}, a subclass of torch.nn.{bases[0]}" if bases else ""


def is_convertible(module: nn.Module) -> bool:
    return parametrize.type_before_parametrizations(module) in _OURS


def _matches(model: nn.Module, counterparts: dict[type, type]) -> list[tuple[str, Any, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    classes = [(path, m, parametrize.type_before_parametrizations(m)) for path, m in model.named_modules()]
    return [(path, module, counterparts[cls]) for path, module, cls in classes if cls in counterparts]


def _set_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):
        # Parametrizations live in a generated subclass. Deep copies share it, so it must not be edited.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls
