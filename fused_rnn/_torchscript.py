"""jit.trace and jit.script. Their files go to runtimes without our library, so they hold torch's ops."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _modes, _onnx, _schema, reference
from ._schema import Call

_MODES = ("RNN_TANH", "RNN_RELU", "LSTM", "GRU")  # by cell kind


def trace_stack(call: Call) -> Sequence[Tensor]:
    """Torch's op where it can do the job. Else ONNX's node, or the reference unrolled over the example."""
    ours_only = _schema.PEEPHOLES | _schema.LAYER_NORM | _schema.RETURN_STATES
    extras = (call.lengths, call.reset, call.dropout_mask)
    is_plain = call.cell != _schema.GRU_RESET_BEFORE and not call.flags & ours_only and not call.zoneout
    is_plain = is_plain and all(extra is None for extra in extras)
    if _modes.is_onnx_export() and (not is_plain or call.flags & _schema.PROJECTION):
        return _onnx.run_stack(call)
    if not is_plain or call.flags & _schema.SINGLE_STEP:
        return reference._stack(call)

    batch = call.input.size(1) if call.batch_sizes is None else call.batch_sizes[0]
    count = call.layers() * call.directions()
    with _modes.jit_tracing_paused():
        output_size, hidden_size = call.output_size(), call.hidden_size()
    zeros: Any = call.input.new_zeros
    h = zeros(count, batch, output_size) if call.h0 is None else call.h0
    c = zeros(count, batch, hidden_size) if call.c0 is None else call.c0
    # Dropout between layers has been dealt with. cuDNN needs train=True to allow a backward pass.
    settings = bool(call.flags & _schema.BIAS), call.layers(), 0.0, True, call.directions() == 2
    results = _torch_op(_MODES[call.cell], call.input, call.batch_sizes, h, c, list(call.weights), *settings)
    return results if call.cell == _schema.LSTM else results[:2]


def _torch_op(
    mode: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Time-major; only an LSTM uses `c`. Written out, since TorchScript has no function values."""
    if batch_sizes is None:
        if mode == "LSTM":
            output, h, c = torch.lstm(input, (h, c), weights, bias, layers, dropout, train, both, False)
        elif mode == "GRU":
            output, h = torch.gru(input, h, weights, bias, layers, dropout, train, both, False)
        elif mode == "RNN_TANH":
            output, h = torch.rnn_tanh(input, h, weights, bias, layers, dropout, train, both, False)
        else:
            output, h = torch.rnn_relu(input, h, weights, bias, layers, dropout, train, both, False)
    elif mode == "LSTM":
        output, h, c = torch.lstm(input, batch_sizes, (h, c), weights, bias, layers, dropout, train, both)
    elif mode == "GRU":
        output, h = torch.gru(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    elif mode == "RNN_TANH":
        output, h = torch.rnn_tanh(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    else:
        output, h = torch.rnn_relu(input, batch_sizes, h, weights, bias, layers, dropout, train, both)
    return output, h, c


def refuse_options(module: nn.Module, options: dict[str, object]) -> None:
    lacking = [name for name in options if name != "recompute"]
    if lacking:
        raise RuntimeError(
            f"torch.jit.script cannot compile a {type(module).__name__} with {', '.join(lacking)}: "
            "a scripted module runs torch's own kernels, which lack them. Use torch.export instead."
        )


def namesake_forward(namesake: type[nn.Module]) -> Any:
    """A torch.nn cell's `forward` under another name, for TorchScript to compile beside ours."""
    forward: Any = namesake.forward
    copy = FunctionType(forward.__code__, forward.__globals__, "_namesake_forward", forward.__defaults__)
    copy.__annotations__ = forward.__annotations__
    return copy


class Scriptable(nn.RNNBase):
    """What TorchScript compiles in place of a layer's `forward`: one overload for each kind of input.

    Tuples and optionals stand in for lists, which the legacy ONNX exporter could not follow.
    """

    __overloads__ = {"forward": ["_script_padded", "_script_packed"]}  # noqa: RUF012

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if "forward" in vars(cls):
            cls.__overloads__ = {}  # they would silently replace a user's own forward

    def _script_layers(
        self, input: Tensor, batch_sizes: Tensor | None, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # torch.jit.script has refused these already, but a ScriptModule's constructor does not ask.
        if self._has_options:
            raise RuntimeError("a scripted layer runs torch's own kernels, which lack this layer's options")
        self.check_input(input, batch_sizes)
        count, batch, width = self.get_expected_hidden_size(input, batch_sizes)
        if h is None:
            h = input.new_zeros(count, batch, width)
        if c is None:
            c = input.new_zeros(count, batch, self.hidden_size)
        self.check_hidden_size(h, (count, batch, width))
        self.check_hidden_size(c, (count, batch, self.hidden_size))
        transpose = self.batch_first and batch_sizes is None
        output, h, c = _torch_op(
            self.mode,
            input.transpose(0, 1) if transpose else input,
            batch_sizes,
            h,
            c,
            self._flat_weights,  # type: ignore[arg-type]
            self.bias,
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
        )
        return output.transpose(0, 1) if transpose else output, h, c

    def _script_tensor(
        self, input: Tensor, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        unbatched, batch_dim = input.dim() == 2, 0 if self.batch_first else 1
        if unbatched:
            input = input.unsqueeze(batch_dim)
        if h is not None and unbatched:
            h = h.unsqueeze(1)
        if c is not None and unbatched:
            c = c.unsqueeze(1)
        output, h_n, c_n = self._script_layers(input, None, h, c)
        if unbatched:
            output, h_n, c_n = output.squeeze(batch_dim), h_n.squeeze(1), c_n.squeeze(1)
        return output, h_n, c_n

    def _script_sequence(
        self, input: PackedSequence, h: Tensor | None, c: Tensor | None
    ) -> tuple[PackedSequence, Tensor, Tensor]:
        data, batch_sizes, order, inverse = input
        if h is not None and order is not None:
            h = h.index_select(1, order)
        if c is not None and order is not None:
            c = c.index_select(1, order)
        output, h_n, c_n = self._script_layers(data, batch_sizes, h, c)
        if inverse is not None:
            h_n, c_n = h_n.index_select(1, inverse), c_n.index_select(1, inverse)
        return PackedSequence(output, batch_sizes, order, inverse), h_n, c_n


class ScriptableWithH(Scriptable):
    @torch.jit.export
    def _script_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, h, _ = self._script_tensor(input, hx, None)
        return output, h

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, h, _ = self._script_sequence(input, hx, None)
        return output, h


class ScriptableWithHAndC(Scriptable):
    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is None:
            output, h, c = self._script_tensor(input, None, None)
        else:
            output, h, c = self._script_tensor(input, hx[0], hx[1])
        return output, (h, c)

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        if hx is None:
            output, h, c = self._script_sequence(input, None, None)
        else:
            output, h, c = self._script_sequence(input, hx[0], hx[1])
        return output, (h, c)
