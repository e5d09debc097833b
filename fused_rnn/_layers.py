"""LSTM, GRU and RNN."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _modes, _schema
from ._frontend import Lengths, State, has_effect, run_layers
from ._module_base import Device, FusedModule, check_option
from ._routing import infer, is_bare_inference, run_stack
from ._torchscript import ScriptableWithH, ScriptableWithHAndC

_SETTINGS = ("dropout", "recurrent_dropout", "zoneout", "recompute", "reset_after")  # may be assigned later


class FusedLayer(FusedModule, nn.RNNBase):
    recurrent_dropout: float
    zoneout: float
    recompute: bool

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Any, ...]:
        """Returns `output, state` as torch.nn does.

        Args:
            lengths: (B,) integers from 0 to T. The output is zero past a row's length, and the final
                state is the one at its last step.
            reset: (T, B), or (B, T) with `batch_first`. True zeroes that row's state before that step.
            return_states: also return the state after every step, with a leading time axis.
        """
        flags = self._flags | _schema.RETURN_STATES if return_states else self._flags
        cell, weights, rates, batch_first = self._cell(), self._read_weights(), self._rates, self.batch_first
        noise = rates and (self.training, *rates)
        is_plain = lengths is None and reset is None and not (noise and has_effect(noise))
        if (
            is_plain
            and is_bare_inference()
            and (result := infer(input, weights, cell, flags, hx, batch_first))
        ):
            return result
        return run_layers(run_stack, cell, flags, weights, input, hx, batch_first, lengths, reset, noise)

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs while tracing. The legacy ONNX exporter passes a bare layer all its arguments by position."""
        if len(args) == 5 and type(self).forward is FusedLayer.forward:
            input, hx, lengths, reset, as_tensor = args
            with _modes.jit_tracing_paused():
                return_states = bool(as_tensor)
            return super()._slow_forward(input, hx, lengths=lengths, reset=reset, return_states=return_states)
        return super()._slow_forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in _SETTINGS and name in self.__dict__ and "_flags" in self.__dict__
        super().__setattr__(name, check_option(name, value) if is_setting and name != "dropout" else value)
        if is_setting:
            self._digest_options()

    def _digest_options(self) -> None:
        """So that a plain call reads no rate: Dynamo would make each a symbol, and then start again."""
        rates = self.dropout, self.recurrent_dropout, self.zoneout
        self._rates = rates if any(rates) else None
        self._flags = self._flags & ~_schema.RECOMPUTE | (_schema.RECOMPUTE if self.recompute else 0)
        self._has_options = bool(self._changed_options().keys() - {"recompute"})

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the weights where they lie."""

    def _namesake_flags(self) -> int:
        return (
            (_schema.BIAS if self.bias else 0)
            | (_schema.BIDIRECTIONAL if self.bidirectional else 0)
            | (_schema.PROJECTION if self.proj_size else 0)
        )

    def _adopt(self, **options: Any) -> None:
        super()._adopt(**options)
        self._digest_options()
        stems = _schema.weight_stems(self._cell(), self._flags)
        suffixes = _schema.name_suffixes(self._flags, self.num_layers)
        self._all_weights = [[stem + suffix for stem in stems] for suffix in suffixes]
        self._flat_weights_names = list(self._weight_names)
        self._init_flat_weights()

    def _init_flat_weights(self) -> None:
        # Only TorchScript and outside code read this list. Evaluating a parametrization for it, as
        # torch.nn does, would leave a non-leaf tensor on the module and break deepcopy.
        like = next(self.parameters(), torch.empty(0))
        stored: dict[str, Any] = {**self._parameters, **self._buffers, **self.__dict__}
        self._flat_weights = [stored.get(name, like.new_empty(0)) for name in self._flat_weights_names]
        self._flat_weight_refs = [None] * len(self._flat_weights)

    def _update_flat_weights(self) -> None:
        """For a subclass that runs torch's kernels itself, which calls this first."""
        self._flat_weights = [getattr(self, name, None) for name in self._flat_weights_names]

    def __prepare_scriptable__(self) -> nn.Module:
        with torch.no_grad():
            self._update_flat_weights()
        return super().__prepare_scriptable__()


class LSTM(FusedLayer, ScriptableWithHAndC, nn.LSTM):  # type: ignore[misc]
    """torch.nn.LSTM on fused kernels. Beyond its arguments:

    Args:
        peephole: the input, forget and output gates also see the cell state, as in ONNX.
        layer_norm: normalise the two products and the cell state (Ba et al.).
        recurrent_dropout: in training, drop units of h where it enters W_hh, with one mask for all steps.
        zoneout: in training, each unit of h and c keeps its old value with this probability at each step.
        recompute: keep only sparse checkpoints for the backward pass, which recomputes the gates.
    """

    _options = ("peephole", "layer_norm", "recurrent_dropout", "zoneout", "recompute")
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
        return _schema.LSTM


class GRU(FusedLayer, ScriptableWithH, nn.GRU):  # type: ignore[misc]
    """torch.nn.GRU on fused kernels. Beyond its arguments:

    Args:
        reset_after: False gives the GRU of Cho et al., whose reset gate acts before W_hn.
        layer_norm, recurrent_dropout, zoneout, recompute: as for `LSTM`.
    """

    _options = ("reset_after", "layer_norm", "recurrent_dropout", "zoneout", "recompute")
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
        return _schema.GRU if self.reset_after else _schema.GRU_RESET_BEFORE


class RNN(FusedLayer, ScriptableWithH, nn.RNN):  # type: ignore[misc]
    """torch.nn.RNN on fused kernels. Beyond its arguments:

    Args:
        recurrent_dropout, zoneout, recompute: as for `LSTM`.
    """

    _options = ("recurrent_dropout", "zoneout", "recompute")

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
        return _schema.RNN_TANH if self.mode == "RNN_TANH" else _schema.RNN_RELU
