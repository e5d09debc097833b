"""jit.trace and jit.script. Their files go to runtimes without our library, so they hold torch's ops."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _modes, _onnx, _schema, reference
from ._schema import Call

_MODES = ("RNN_TANH", "RNN_RELU", "LSTM", "GRU")  # by cell kind


def trace_stack(call: Call) -> list[Tensor]:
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
        widths = call.output_size(), call.hidden_size()
    state = [
        call.input.new_zeros(count, batch, width) if given is None else given  # type: ignore[arg-type]
        for given, width in zip(
            (call.h0, call.c0), widths[: 2 if call.cell == _schema.LSTM else 1], strict=False
        )
    ]
    bias, bidirectional = bool(call.flags & _schema.BIAS), call.directions() == 2
    # Dropout between layers has been dealt with; cuDNN needs train=True to allow a backward pass.
    settings = bias, call.layers(), 0.0, True, bidirectional
    return _torch_op(_MODES[call.cell], call.input, call.batch_sizes, state, list(call.weights), *settings)


def _torch_op(
    mode: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    state: list[Tensor],
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both: bool,
) -> list[Tensor]:
    """Time-major. Written out, since TorchScript cannot hold a function in a variable."""
    h = state[0]
    if batch_sizes is None:
        if mode == "LSTM":
            return list(torch.lstm(input, state, weights, bias, layers, dropout, train, both, False))
        if mode == "GRU":
            return list(torch.gru(input, h, weights, bias, layers, dropout, train, both, False))
        if mode == "RNN_TANH":
            return list(torch.rnn_tanh(input, h, weights, bias, layers, dropout, train, both, False))
        return list(torch.rnn_relu(input, h, weights, bias, layers, dropout, train, both, False))
    if mode == "LSTM":
        return list(torch.lstm(input, batch_sizes, state, weights, bias, layers, dropout, train, both))
    if mode == "GRU":
        return list(torch.gru(input, batch_sizes, h, weights, bias, layers, dropout, train, both))
    if mode == "RNN_TANH":
        return list(torch.rnn_tanh(input, batch_sizes, h, weights, bias, layers, dropout, train, both))
    return list(torch.rnn_relu(input, batch_sizes, h, weights, bias, layers, dropout, train, both))


def refuse_options(module: nn.Module, options: dict[str, object]) -> None:
    """For `__prepare_scriptable__`."""
    lacking = [name for name in options if name != "recompute"]
    if lacking:
        raise RuntimeError(
            f"torch.jit.script cannot compile a {type(module).__name__} with {', '.join(lacking)}: "
            "a scripted module runs torch's own kernels, which lack them. Use torch.export instead."
        )


class Scriptable(nn.RNNBase):
    """What TorchScript compiles in place of a layer's `forward`, as one overload for each kind of input."""

    __overloads__ = {"forward": ["_script_padded", "_script_packed"]}  # noqa: RUF012

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if "forward" in vars(cls) and not cls.__module__.startswith("fused_rnn."):
            cls.__overloads__ = {}  # the overloads would silently replace a user's own forward

    def _script_layers(self, input: Tensor, batch_sizes: Tensor | None, state: list[Tensor]) -> list[Tensor]:
        """`input` is batched, and an empty `state` means zeros."""
        self.check_input(input, batch_sizes)
        h_shape = self.get_expected_hidden_size(input, batch_sizes)
        c_shape = (h_shape[0], h_shape[1], self.hidden_size)
        if len(state) == 0:
            state = [input.new_zeros(h_shape), input.new_zeros(c_shape)]
        self.check_hidden_size(state[0], h_shape)
        if self.mode == "LSTM":
            self.check_hidden_size(state[1], c_shape)
        transpose = self.batch_first and batch_sizes is None
        results = _torch_op(
            self.mode,
            input.transpose(0, 1) if transpose else input,
            batch_sizes,
            state,
            self._flat_weights,  # type: ignore[arg-type]
            self.bias,
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
        )
        return [results[0].transpose(0, 1) if transpose else results[0]] + results[1:]  # noqa: RUF005

    def _script_tensor(self, input: Tensor, state: list[Tensor]) -> list[Tensor]:
        if input.dim() != 2:
            return self._script_layers(input, None, state)
        batch_dim = 0 if self.batch_first else 1
        results = self._script_layers(input.unsqueeze(batch_dim), None, [part.unsqueeze(1) for part in state])
        return [results[0].squeeze(batch_dim)] + [part.squeeze(1) for part in results[1:]]

    def _script_sequence(
        self, input: PackedSequence, state: list[Tensor]
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, order, inverse = input
        if order is not None:
            state = [part.index_select(1, order) for part in state]
        results = self._script_layers(data, batch_sizes, state)
        state = results[1:]
        if inverse is not None:
            state = [part.index_select(1, inverse) for part in state]
        return PackedSequence(results[0], batch_sizes, order, inverse), state


class ScriptableWithH(Scriptable):
    @torch.jit.export
    def _script_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        results = self._script_tensor(input, [] if hx is None else [hx])
        return results[0], results[1]

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        output, state = self._script_sequence(input, [] if hx is None else [hx])
        return output, state[0]


class ScriptableWithHAndC(Scriptable):
    @torch.jit.export
    def _script_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        results = self._script_tensor(input, [] if hx is None else list(hx))
        return results[0], (results[1], results[2])

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        output, state = self._script_sequence(input, [] if hx is None else list(hx))
        return output, (state[0], state[1])
