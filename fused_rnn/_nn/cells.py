"""LSTMCell, GRUCell and RNNCell."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting

from .._export.torchscript import namesake_forward
from .._ops import schema
from .._ops.call import Call
from .._ops.frontend import split_state, without_none
from .._ops.options import gru_cell
from .._ops.schema import CELL_NUMBERS
from .._routes.router import run
from .._scan.layers import run_with_activations
from .._torch import read_weights
from .base import Activation, Device, FusedModule
from .private import PrivateEngine


class FusedCell(FusedModule, nn.RNNCellBase):
    _read_weights = read_weights

    def _namesake_flags(self) -> int:
        # A cell always has the attributes bias_ih and bias_hh, and each may be None on any call.
        return schema.SINGLE_STEP | schema.BIAS

    def _step(self, input: Tensor, hx: Any) -> Any:
        """Returns the next state."""
        cell, weights, flags = self._cell(), read_weights(self), self._flags
        if weights[2] is None or weights[3] is None:
            weights, flags = without_none(weights, flags)
        engine: Any = run if self._activations is None else partial(run_with_activations, self._activations)
        if self._opacus_hooks:
            engine = PrivateEngine(self, engine, input, weights)
        state = engine(Call(input, weights, cell, flags, () if hx is None else split_state(hx, cell)))
        return state[0] if len(state) == 1 else tuple(state)


class LSTMCell(FusedCell, nn.LSTMCell):
    """torch.nn.LSTMCell on fused kernels, with `peephole`, `layer_norm` and activations as for `LSTM`."""

    _namesake_forward = namesake_forward(nn.LSTMCell)
    peephole: bool
    layer_norm: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
        layer_norm: bool = False,
        activation: Activation | None = None,
        gate_activation: Activation | None = None,
    ) -> None:
        namesake = partial(super().__init__, input_size, hidden_size, bias, device, dtype)
        self._build(
            namesake,
            peephole=peephole,
            layer_norm=layer_norm,
            activation=activation,
            gate_activation=gate_activation,
        )

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if is_scripting():
            return self._namesake_forward(input, hx)
        return self._step(input, hx)

    def _cell(self) -> int:
        return CELL_NUMBERS["lstm"]


class GRUCell(FusedCell, nn.GRUCell):
    """torch.nn.GRUCell on fused kernels, with `reset_after`, `layer_norm` and activations as for `GRU`."""

    _namesake_forward = namesake_forward(nn.GRUCell)
    reset_after: bool
    layer_norm: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        layer_norm: bool = False,
        activation: Activation | None = None,
        gate_activation: Activation | None = None,
    ) -> None:
        namesake = partial(super().__init__, input_size, hidden_size, bias, device, dtype)
        self._build(
            namesake,
            reset_after=reset_after,
            layer_norm=layer_norm,
            activation=activation,
            gate_activation=gate_activation,
        )

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting():
            return self._namesake_forward(input, hx)
        return self._step(input, hx)

    def _cell(self) -> int:
        return gru_cell(self.reset_after)


class RNNCell(FusedCell, nn.RNNCell):
    """torch.nn.RNNCell on fused kernels."""

    _namesake_forward = namesake_forward(nn.RNNCell)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._build(partial(super().__init__, input_size, hidden_size, bias, nonlinearity, device, dtype))

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting():
            return self._namesake_forward(input, hx)
        return self._step(input, hx)

    def _cell(self) -> int:
        if self.nonlinearity == "tanh":
            return CELL_NUMBERS["rnn_tanh"]
        if self.nonlinearity != "relu" and hasattr(self, "_flags"):  # as in torch.nn, not while constructing
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return CELL_NUMBERS["rnn_relu"]
