"""A call on explicit weights, as `functional` and `reference` both take it."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _schema
from ._frontend import Lengths, State, run_layers

Input = Tensor | PackedSequence
Weights = Mapping[str, Tensor]


class Options(TypedDict, total=False):
    batch_first: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    recompute: bool
    training: bool
    lengths: Lengths | None
    reset: Tensor | None
    return_states: bool


def gru_kind(reset_after: bool) -> int:
    return _schema.GRU if _checks.check_switch("reset_after", reset_after) else _schema.GRU_RESET_BEFORE


def rnn_kind(nonlinearity: str) -> int:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return _schema.RNN_TANH if nonlinearity == "tanh" else _schema.RNN_RELU


def run(
    engine: _schema.Engine,
    cell: int,
    input: Input,
    weights: Weights,
    hx: State | None,
    *,
    batch_first: bool = False,
    dropout: float = 0,
    recurrent_dropout: float = 0,
    zoneout: float = 0,
    recompute: bool = False,
    training: bool = False,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
    return_states: bool = False,
) -> tuple[Any, ...]:
    flags, ordered = _read_structure(cell, weights)
    if recompute:
        flags |= _schema.RECOMPUTE
    if return_states:
        flags |= _schema.RETURN_STATES
    noise = None
    if dropout != 0 or recurrent_dropout != 0 or zoneout != 0:
        noise = (
            training,
            _checks.check_rate("dropout", dropout),
            _checks.check_rate("recurrent_dropout", recurrent_dropout),
            _checks.check_rate("zoneout", zoneout),
        )
    return run_layers(engine, cell, flags, ordered, input, hx, batch_first, lengths, reset, noise)


def _read_structure(cell: int, weights: Weights) -> tuple[int, list[Tensor]]:
    """The flags that the keys imply, and the tensors in the ops' order."""
    if not hasattr(weights, "keys"):
        raise TypeError(f"weights must map parameter names to tensors, got {type(weights).__name__}")
    telltales = {"bias_ih_l0": _schema.BIAS, "weight_ih_l0_reverse": _schema.BIDIRECTIONAL}
    if cell not in (_schema.RNN_TANH, _schema.RNN_RELU):
        telltales["ln_gain_ih_l0"] = _schema.LAYER_NORM
    if cell == _schema.LSTM:
        telltales["weight_hr_l0"] = _schema.PROJECTION
        telltales["weight_ch_l0"] = _schema.PEEPHOLES
    flags = sum(flag for name, flag in telltales.items() if name in weights)
    _checks.check_combination(cell, flags)
    layers = 1
    while f"weight_ih_l{layers}" in weights:
        layers += 1
    names = _schema.weight_names(cell, flags, layers)
    missing = [name for name in names if name not in weights]
    if missing or len(names) != len(weights):
        unexpected = [name for name in weights if name not in names]
        raise ValueError(
            f"weights are not those of a {layers}-layer {_schema.FAMILY[cell]}: "
            f"missing {missing}, unexpected {unexpected}"
        )
    return flags, [weights[name] for name in names]
