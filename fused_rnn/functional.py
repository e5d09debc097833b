"""The fused layers as functions of explicit weights.

`weights` maps a module's parameter names to tensors, as `dict(layer.named_parameters())` does. Layers,
directions, bias, projection, peepholes and layer norm follow from its keys. The keyword options mean what
they do on the modules:

    batch_first=False, dropout=0.0, recurrent_dropout=0.0, zoneout=0.0, recompute=False, training=False,
    lengths=None, reset=None, mask=None, return_states=False
"""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ._ops import explicit
from ._ops.explicit import Input, Options, Weights
from ._routes import router

__all__ = ["gru", "lstm", "rnn"]


def lstm(
    input: Input,
    weights: Weights,
    hx: tuple[Tensor, Tensor] | None = None,
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Returns `output, (h_n, c_n)`, and with `return_states` also `(h, c)` after every step."""
    return explicit.run(router.run, explicit.LSTM, input, weights, hx, options)


def gru(
    input: Input,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Returns `output, h_n`, and with `return_states` also h after every step."""
    return explicit.run(router.run, explicit.gru(reset_after), input, weights, hx, options)


def rnn(
    input: Input,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Returns `output, h_n`, and with `return_states` also h after every step."""
    return explicit.run(router.run, explicit.rnn(nonlinearity), input, weights, hx, options)
