"""from_keras. It reads a layer through its own methods, so Keras 2 and 3 serve alike, on any backend."""

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._nn.activations import NamedActivation
from .._nn.imported import MERGES
from .layer import Layer, activation_options, in_our_order, make_layer, to_tensor

_PACKAGES = ("keras", "tf_keras", "tensorflow")
# Our family, Keras's gates as indices into ours, and the setting that rules each place of an activation.
_CLASSES = {
    "LSTM": (
        "LSTM",
        (0, 1, 2, 3),
        {"gates": "recurrent_activation", "candidate": "activation", "output": "activation"},
    ),
    "GRU": ("GRU", (1, 0, 2), {"gates": "recurrent_activation", "candidate": "activation"}),
    "SimpleRNN": ("RNN", (0,), {"candidate": "activation"}),
}
_SAME_NAMES = (
    "sigmoid tanh relu relu6 hard_tanh hard_silu elu selu gelu silu mish softsign softplus exponential"
)
_ACTIVATIONS = {name: NamedActivation(name) for name in _SAME_NAMES.split()} | {
    "linear": NamedActivation("affine", (1.0, 0.0)),
    "leaky_relu": NamedActivation("leaky_relu", (0.2,)),
    "swish": NamedActivation("silu"),
}

# Every key of a layer's config is in one of these. One that a later Keras adds is refused.
_READ = {
    *("units", "use_bias", "activation", "recurrent_activation", "reset_after", "dtype", "trainable"),
    *("go_backwards", "time_major", "stateful", "dropout", "recurrent_dropout"),
    *("layer", "backward_layer", "merge_mode"),
}
_CHOOSE_AMONG_RESULTS = {"return_sequences", "return_state", "zero_output_for_mask"}
_CHANGE_NO_RESULT = {
    *("name", "batch_input_shape", "input_shape", "unroll", "implementation", "use_cudnn", "seed"),
    *("kernel_initializer", "recurrent_initializer", "bias_initializer", "unit_forget_bias"),
}
_OF_THE_TRAINING_LOOP = (
    *("kernel_regularizer", "recurrent_regularizer", "bias_regularizer", "activity_regularizer"),
    *("kernel_constraint", "recurrent_constraint", "bias_constraint"),
)
_KNOWN = _READ | _CHOOSE_AMONG_RESULTS | _CHANGE_NO_RESULT | set(_OF_THE_TRAINING_LOOP)


class _Direction(NamedTuple):
    settings: dict[str, Any]  # by Keras's names: those that both directions must share
    options: dict[str, Any]  # for our constructor
    weights: dict[str, Tensor]


def from_keras(layer: Any) -> Layer:
    """Our layer for a built Keras `LSTM`, `GRU`, `SimpleRNN` or `Bidirectional`, with a copy of its weights.

    It is batch-first and in eval mode, and returns `output, state` whatever `return_sequences` and
    `return_state` say. A setting that cannot be reproduced raises ValueError, which names it.
    """
    is_pair = _class_name(layer, *_CLASSES, "Bidirectional") == "Bidirectional"
    sources = [layer.forward_layer, layer.backward_layer] if is_pair else [layer]
    try:
        directions = [_read(source) for source in sources]
        left_out = [name for source in (layer, *sources) for name in _check_config(source)]
        for name, value in directions[0].settings.items():
            if (other := directions[-1].settings[name]) != value:
                raise ValueError(
                    f"backward_layer differs from the forward one in {name}: {other} and {value}"
                )
        merge_mode = layer.merge_mode if is_pair else "concat"
        if merge_mode != "concat" and merge_mode not in MERGES:
            raise ValueError(f"merge_mode={merge_mode!r} cannot be reproduced")
    except ValueError as error:
        raise ValueError(f"cannot import the Keras layer {layer.name!r}: {error}") from None

    if left_out := list(dict.fromkeys(left_out)):
        warnings.warn(
            f"from_keras leaves {', '.join(left_out)} of {layer.name!r} to your training loop", stacklevel=2
        )
    settings, options = directions[0].settings, directions[0].options
    biased = next((d.weights for d in directions if "bias_ih" in d.weights), {})
    weights = [{stem: torch.zeros_like(w) for stem, w in biased.items()} | d.weights for d in directions]
    additions = {
        "go_backwards": bool(sources[0].go_backwards),
        "merge_mode": merge_mode,
        "input_dropout": settings["dropout"],
    }
    ours = make_layer(settings["class"], weights, options, additions)
    for name, parameter in ours.named_parameters():
        parameter.requires_grad_(bool(layer.trainable and sources[name.endswith("_reverse")].trainable))
    return ours


def _is_keras_s(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _PACKAGES


def _class_name(layer: Any, *names: str) -> str:
    cls = type(layer)
    if cls.__name__ in names and _is_keras_s(cls):
        return cls.__name__
    expected = f"expected one of Keras's {', '.join(names)}, got {cls.__name__}"
    if any(base.__name__ in (*names, "RNN") and _is_keras_s(base) for base in cls.__mro__):
        raise ValueError(f"{expected}: a subclass, or a layer around a cell, may compute anything")
    raise TypeError(expected)


def _check_config(layer: Any) -> list[str]:
    """Returns the settings that belong to a training loop in PyTorch, and not to a layer."""
    config = {name: value for name, value in layer.get_config().items() if value is not None}
    if unknown := [name for name in config if name not in _KNOWN]:
        raise ValueError(f"its setting {unknown[0]}={config[unknown[0]]!r} is unknown")
    is_mixed = layer.compute_dtype != layer.variable_dtype
    policy = [f"the dtype policy {layer.dtype_policy.name}"] if is_mixed else []
    return [name for name in _OF_THE_TRAINING_LOOP if name in config] + policy


def _read(layer: Any) -> _Direction:
    family, order, places = _CLASSES[_class_name(layer, *_CLASSES)]
    config, arrays = layer.get_config(), layer.get_weights()
    if not arrays:
        raise ValueError("it has no weights until it is built")
    if layer.stateful:
        raise ValueError(
            "stateful=True cannot be reproduced, since our layers keep no state. Set `stateful` to False on "
            "the Keras layer, and pass each call's state to the next, or use a Stream"
        )
    settings = {
        "class": family,
        "units": config["units"],
        "dtype": arrays[0].dtype.name,
        "reset_after": bool(config.get("reset_after", True)),
        "time_major": bool(config.get("time_major", False)),
        "dropout": float(config["dropout"]),
        "recurrent_dropout": float(config["recurrent_dropout"]),
    }
    options = {"batch_first": not settings["time_major"], "recurrent_dropout": settings["recurrent_dropout"]}
    if family == "GRU":
        options["reset_after"] = settings["reset_after"]
    settings |= {name: _activation(name, getattr(layer.cell, name)) for name in places.values()}
    functions = {place: settings[name] for place, name in places.items()}
    options |= activation_options(family, functions, f"activation={settings['activation']}")
    return _Direction(settings, options, _weights(arrays, order))


def _activation(setting: str, function: Any) -> NamedActivation:
    # A function of the user's own may have any name. Outside `activations`, Keras's have other defaults.
    name = getattr(function, "__name__", "") if _is_keras_s(function) else ""
    if name in ("sigmoid", "tanh", "relu") or (name and ".activations" in function.__module__):
        if name == "hard_sigmoid":
            package = sys.modules[function.__module__.partition(".")[0]]
            return NamedActivation(name, (0.2 if package.__version__.startswith("2.") else 1 / 6, 0.5))
        if name in _ACTIVATIONS:
            return _ACTIVATIONS[name]
    raise ValueError(f"{setting}={name or function!r} cannot be reproduced")


def _weights(arrays: list[np.ndarray], order: tuple[int, ...]) -> dict[str, Tensor]:
    kernel, recurrent_kernel, *biases = (to_tensor(array, "a weight") for array in arrays)
    weights = {"weight_ih": kernel.T, "weight_hh": recurrent_kernel.T}
    for bias in biases:  # only a GRU with reset_after has a row for each product
        weights["bias_ih"], weights["bias_hh"] = bias if bias.dim() == 2 else (bias, torch.zeros_like(bias))
    return {stem: in_our_order(weight, order) for stem, weight in weights.items()}
