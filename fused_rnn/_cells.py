"""LSTMCell, GRUCell and RNNCell."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting

from . import _checks, _schema
from ._frontend import run_unbatched_step
from ._module_base import Device, FusedModule
from ._routing import infer, is_bare_inference, run_stack
from ._torchscript import namesake_forward


class FusedCell(FusedModule, nn.RNNCellBase):
    def _namesake_flags(self) -> int:
        # A cell always has the attributes bias_ih and bias_hh, and each may be None on any call.
        return _schema.SINGLE_STEP | _schema.BIAS

    def _without_none(self, weights: Any) -> tuple[Sequence[Tensor], int]:
        """The ops' weights and flags, with None gone from the biases."""
        if weights[2] is None and weights[3] is None:
            return [*weights[:2], *weights[4:]], self._flags & ~_schema.BIAS
        bias = weights[2] if weights[3] is None else weights[3]
        return [torch.zeros_like(bias) if w is None else w for w in weights], self._flags

    def _step(self, input: Tensor, hx: Any) -> Any:
        """Returns the next state."""
        cell, weights, flags = self._cell(), self._read_weights(), self._flags
        if weights[2] is None or weights[3] is None:
            weights, flags = self._without_none(weights)
        if is_bare_inference() and (state := infer(input, weights, cell, flags, hx, False)) is not None:
            return state
        h, c = _checks.split_pair(hx) if cell == _schema.LSTM and hx is not None else (hx, None)
        if input.dim() == 2:
            state = run_stack(input, weights, cell, flags, h, c)
        else:
            state = run_unbatched_step(run_stack, _schema.Call(input, weights, cell, flags, h, c))
        return (state[0], state[1]) if cell == _schema.LSTM else state[0]


class LSTMCell(FusedCell, nn.LSTMCell):
    """torch.nn.LSTMCell on fused kernels, with `peephole` and `layer_norm` as for `LSTM`."""

    _options = ("peephole", "layer_norm")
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
    ) -> None:
        namesake = partial(super().__init__, input_size, hidden_size, bias, device, dtype)
        self._build(namesake, peephole=peephole, layer_norm=layer_norm)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if is_scripting():
            return self._namesake_forward(input, hx)
        return self._step(input, hx)

    def _cell(self) -> int:
        return _schema.LSTM


class GRUCell(FusedCell, nn.GRUCell):
    """torch.nn.GRUCell on fused kernels, with `reset_after` and `layer_norm` as for `GRU`."""

    _options = ("reset_after", "layer_norm")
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
    ) -> None:
        namesake = partial(super().__init__, input_size, hidden_size, bias, device, dtype)
        self._build(namesake, reset_after=reset_after, layer_norm=layer_norm)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting():
            return self._namesake_forward(input, hx)
        return self._step(input, hx)

    def _cell(self) -> int:
        return _schema.GRU if self.reset_after else _schema.GRU_RESET_BEFORE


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
            return _schema.RNN_TANH
        if self.nonlinearity != "relu" and hasattr(self, "_flags"):  # as in torch.nn, not while constructing
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return _schema.RNN_RELU
