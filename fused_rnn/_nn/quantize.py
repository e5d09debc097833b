"""quantize: int8 weights for the layers and cells of a model. docs/precision.md has the stored format."""

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._ops import schema
from .._ops.packed import PackedWeight, round_to_int8
from .base import FusedModule
from .convert import convert, is_convertible
from .snapshot import describe, remove_weight_hooks

_Model = TypeVar("_Model", bound=nn.Module)

# What follows a matrix's name in a state_dict, for each of round_to_int8's results.
_SUFFIXES = ("_int8", "_row_scales", "_column_scales")


def quantize(model: _Model) -> _Model:
    """Gives every LSTM, GRU, RNN and cell in `model` int8 weights, in place, and returns `model`.

    They may be this package's or torch.nn's, and `model` may itself be one. They then serve only
    inference, in float32 on the CPU, with every option. No calibration data is needed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    rounded = {}
    for path, module in model.named_modules():
        if isinstance(module, FusedModule) or is_convertible(module):
            try:
                rounded[module] = _rounded_weights(module)
            except ValueError as error:
                raise ValueError(f"cannot quantize {path or 'the layer'}: {error}") from None
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            warnings.warn(
                f"{path or 'the layer'} is left in floating point: {type(module).__name__} is a subclass of "
                "torch.nn's class, and may compute something else. Derive it from fused_rnn's instead.",
                stacklevel=2,
            )
    convert(model)
    for module, weights in rounded.items():
        if weights:
            _replace_weights(module, weights)
    return model


def _rounded_weights(layer: nn.Module) -> dict[str, Any]:
    """By name, as eval mode has them now. Empty if the layer has them already."""
    call = describe(layer)
    if isinstance(call.weights[0], PackedWeight):
        return {}
    if not call.input.is_cpu:
        raise ValueError(f"int8 runs on the CPU, but it is on {call.input.device}")
    names = schema.weight_names(call.cell, call.flags, call.layers())
    with torch.inference_mode(False), torch.no_grad():
        return {
            name: PackedWeight(round_to_int8(weight), call.cell, stem)
            if weight.dim() == 2
            else nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False)
            for name, stem, weight in zip(names, call.stems(), call.weights, strict=True)
        }


def _replace_weights(layer: Any, weights: dict[str, Any]) -> None:
    remove_weight_hooks(layer)
    if parametrize.is_parametrized(layer):
        # remove_parametrizations would edit a class that deep copies share.
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
    for name, weight in weights.items():
        if hasattr(layer, name):
            delattr(layer, name)
        setattr(layer, name, weight)
    layer._adopt()
    layer.register_state_dict_post_hook(_save_matrices)
    layer.register_load_state_dict_pre_hook(_load_matrices)


def _matrices(layer: nn.Module) -> dict[str, PackedWeight]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, PackedWeight)}


# Pickled layers name these two hooks, so they must stay in this module.
def _save_matrices(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, matrix in _matrices(layer).items():
        state.update(
            {prefix + name + suffix: part for suffix, part in zip(_SUFFIXES, matrix.parts(), strict=True)}
        )


def _load_matrices(
    layer: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name, matrix in _matrices(layer).items():
        keys = [prefix + name + suffix for suffix in _SUFFIXES]
        missing += [key for key in keys if key not in state]
        parts = {key: state.pop(key) for key in keys if key in state}
        try:
            if prefix + name in state:
                raise ValueError("it is in floating point: load it into the model before quantize")
            if parts:
                stem = name[: len("weight_ih")]
                setattr(layer, name, PackedWeight(_checked(parts, matrix.shape), layer._cell(), stem))
        except (ValueError, RuntimeError) as error:
            errors.append(f"cannot load {prefix + name}: {error}")


def _checked(parts: dict[str, Any], shape: torch.Size) -> list[Tensor]:
    expected = (torch.int8, shape), (torch.float32, shape[:1]), (torch.float32, shape[1:])
    if len(parts) < len(expected):
        raise ValueError("its values and both of its scales must come together")
    for (key, part), (dtype, size) in zip(parts.items(), expected, strict=True):
        if not isinstance(part, Tensor) or (part.dtype, part.shape) != (dtype, size):
            got = f"{part.dtype} with shape {tuple(part.shape)}" if isinstance(part, Tensor) else type(part)
            raise ValueError(f"{key} must be {dtype} with shape {tuple(size)}, got {got}")
        if not part.isfinite().all():
            raise ValueError(f"{key} holds NaN or an infinity")
    return [part.cpu() for part in parts.values()]
