"""What both importers end in: one layer from weights with our names and gate order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._native import DTYPES
from .._nn.activations import NamedActivation
from .._nn.imported import ADDITIONS, ImportedGRU, ImportedLSTM, ImportedRNN
from .._nn.layers import GRU, LSTM, RNN
from .._ops import schema

Layer = LSTM | GRU | RNN
_CLASSES: dict[str, tuple[type[Layer], type[Layer]]] = {
    "LSTM": (LSTM, ImportedLSTM),
    "GRU": (GRU, ImportedGRU),
    "RNN": (RNN, ImportedRNN),
}

SIGMOID, TANH, RELU = map(NamedActivation, ("sigmoid", "tanh", "relu"))


def activation_options(family: str, functions: Mapping[str, NamedActivation], setting: str) -> dict[str, Any]:
    """The constructor's arguments for the functions at "gates", "candidate" and "output".

    `setting` is how the source spells them, for the error.
    """
    candidate = functions["candidate"]
    if family == "RNN":
        if candidate not in (TANH, RELU):
            raise ValueError(f"{setting} cannot be reproduced: our RNN has tanh or relu, not {candidate}")
        return {"nonlinearity": candidate.name}
    if (output := functions.get("output", candidate)) != candidate:
        raise ValueError(
            f"{setting} cannot be reproduced: our LSTM has one function for its candidate and its output, "
            f"not {candidate} and {output}"
        )
    return {
        "activation": None if candidate == TANH else candidate,
        "gate_activation": None if functions["gates"] == SIGMOID else functions["gates"],
    }


def to_tensor(array: np.ndarray, name: str) -> Tensor:
    dtype = getattr(torch, array.dtype.name, None)
    if dtype not in DTYPES:
        raise ValueError(f"{name} has dtype {array.dtype.name}, where a floating one is needed")
    return torch.from_numpy(array.astype(np.float64)).to(dtype)  # torch cannot read NumPy's bfloat16


def in_our_order(weight: Tensor, order: Sequence[int]) -> Tensor:
    """`order` gives the source's gates, along the first axis, as indices into ours."""
    blocks = weight.chunk(len(order))
    return torch.cat([blocks[order.index(gate)] for gate in range(len(order))])


def make_layer(
    family: str,
    directions: Sequence[Mapping[str, Tensor]],
    options: Mapping[str, Any],
    additions: Mapping[str, Any],
) -> Layer:
    """In eval mode. `directions` hold weights by stem; `additions` are the settings of an ImportedLayer."""
    additions = {
        name: value for name, value in additions.items() if name not in ADDITIONS or value != ADDITIONS[name]
    }
    first, both = directions[0], len(directions) == 2
    layer: Layer = nn.utils.skip_init(  # which leaves the random generator alone
        _CLASSES[family][bool(additions)],
        first["weight_ih"].shape[1],
        first["weight_hh"].shape[1],
        bias="bias_ih" in first,
        bidirectional=both,
        dtype=first["weight_ih"].dtype,
        **options,
    )
    suffixes = schema.suffixes(schema.BIDIRECTIONAL if both else 0, 0)
    pairs = zip(directions, suffixes, strict=True)
    layer.load_state_dict({stem + suffix: w for weights, suffix in pairs for stem, w in weights.items()})
    for name, value in additions.items():
        setattr(layer, name, value)
    return layer.eval()
