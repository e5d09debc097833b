"""A call on explicit weights, as `functional` and `reference` both take it."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import schema
from .call import Engine
from .frontend import Lengths, State, run_layers
from .noise import Noise
from .options import check_combination, check_option, gru_cell

Input = Tensor | PackedSequence
Weights = Mapping[str, Tensor]
LSTM = schema.CELL_NUMBERS["lstm"]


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


def gru(reset_after: bool) -> int:
    return gru_cell(check_option("reset_after", reset_after))


def rnn(nonlinearity: str) -> int:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return schema.CELL_NUMBERS[f"rnn_{nonlinearity}"]


def run(
    engine: Engine, cell: int, input: Input, weights: Weights, hx: State | None, options: Options
) -> tuple[Any, ...]:
    flags, ordered = _read_structure(cell, weights)
    noise = None
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"got an unexpected keyword argument '{name}'")
        if name in _SWITCHES and value:
            flags |= _SWITCHES[name]
        if name in _RATES and value != 0:
            rates = [check_option(rate, options.get(rate, 0)) for rate in _RATES]
            noise = Noise(options.get("training", False), *rates)
    return run_layers(
        engine, cell, flags, ordered, input, hx, options.get("lengths"), options.get("reset"), noise
    )


_SWITCHES = {
    "batch_first": schema.BATCH_FIRST,
    "recompute": schema.RECOMPUTE,
    "return_states": schema.RETURN_STATES,
}
_RATES = ("dropout", "recurrent_dropout", "zoneout")


def _telltales(family: str) -> dict[str, int]:
    """A weight that shows each flag. Any cell of the family counts, so that a wrong pairing is named."""
    weights = [weight for cell in schema.CELLS.values() if cell.family == family for weight in cell.weights]
    stems = {weight.option: weight.stem for weight in reversed(weights) if weight.option}
    return {f"{stem}_l0": flag for flag, stem in stems.items()} | {
        "weight_ih_l0_reverse": schema.BIDIRECTIONAL
    }


_TELLTALES = {number: _telltales(cell.family) for number, cell in schema.CELLS.items()}


def _read_structure(cell: int, weights: Weights) -> tuple[int, list[Tensor]]:
    """The flags that the keys imply, and the tensors in the ops' order."""
    if not hasattr(weights, "keys"):
        raise TypeError(f"weights must map parameter names to tensors, got {type(weights).__name__}")
    flags = sum([flag for name, flag in _TELLTALES[cell].items() if name in weights])
    check_combination(cell, flags)
    layers = 1
    while f"weight_ih_l{layers}" in weights:
        layers += 1
    names = schema.weight_names(cell, flags, layers)
    missing = [name for name in names if name not in weights]
    if missing or len(names) != len(weights):
        unexpected = [name for name in weights if name not in names]
        raise ValueError(
            f"weights are not those of a {layers}-layer {schema.CELLS[cell].family}: "
            f"missing {missing}, unexpected {unexpected}"
        )
    return flags, [weights[name] for name in names]
