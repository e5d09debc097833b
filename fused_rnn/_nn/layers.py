"""LSTM, GRU and RNN."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .._export.torchscript import ScriptableWithH, ScriptableWithHAndC
from .._ops.options import gru_cell
from .._ops.schema import CELL_NUMBERS
from .base import Device
from .layer_base import FusedLayer


class LSTM(FusedLayer, ScriptableWithHAndC, nn.LSTM):  # type: ignore[misc]
    """torch.nn.LSTM on fused kernels. Beyond its arguments:

    Args:
        peephole: the input, forget and output gates also see the cell state, as in ONNX.
        layer_norm: normalise the two products and the cell state (Ba et al.).
        recurrent_dropout: in training, drop units of h where it enters W_hh, with one mask for all steps.
        zoneout: in training, each unit of h and c keeps its old value with this probability at each step.
        recompute: keep only sparse checkpoints for the backward pass, which recomputes the gates.
    """

    peephole: bool
    layer_norm: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        arguments = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size
        self._build(
            partial(super().__init__, *arguments, device=device, dtype=dtype),
            peephole=peephole,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            recompute=recompute,
        )

    def _cell(self) -> int:
        return CELL_NUMBERS["lstm"]


class GRU(FusedLayer, ScriptableWithH, nn.GRU):  # type: ignore[misc]
    """torch.nn.GRU on fused kernels. Beyond its arguments:

    Args:
        reset_after: False gives the GRU of Cho et al., whose reset gate acts before W_hn.
        layer_norm, recurrent_dropout, zoneout, recompute: as for `LSTM`.
    """

    reset_after: bool
    layer_norm: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        recompute: bool = False,
        **refused: Any,  # such as proj_size: torch.nn words the error
    ) -> None:
        arguments = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        self._build(
            partial(super().__init__, *arguments, device=device, dtype=dtype, **refused),
            reset_after=reset_after,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            recompute=recompute,
        )

    def _cell(self) -> int:
        return gru_cell(self.reset_after)


class RNN(FusedLayer, ScriptableWithH, nn.RNN):  # type: ignore[misc]
    """torch.nn.RNN on fused kernels. Beyond its arguments:

    Args:
        recurrent_dropout, zoneout, recompute: as for `LSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        recompute: bool = False,
        **refused: Any,  # such as proj_size: torch.nn words the error
    ) -> None:
        arguments = (
            input_size,
            hidden_size,
            num_layers,
            nonlinearity,
            bias,
            batch_first,
            dropout,
            bidirectional,
        )
        self._build(
            partial(super().__init__, *arguments, device=device, dtype=dtype, **refused),
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            recompute=recompute,
        )

    def _cell(self) -> int:
        return CELL_NUMBERS["rnn_tanh" if self.mode == "RNN_TANH" else "rnn_relu"]
