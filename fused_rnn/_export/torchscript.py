"""jit.script. Its files go to runtimes without our library, so they hold torch's ops."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._ops.axes import from_time_major, to_time_major
from .._torch import FlatWeights
from .standard import torch_op


def namesake_forward(namesake: type[nn.Module]) -> Any:
    """A torch.nn cell's `forward` under another name, for TorchScript to compile beside ours."""
    forward: Any = namesake.forward
    copy = FunctionType(forward.__code__, forward.__globals__, "_namesake_forward", forward.__defaults__)
    copy.__annotations__ = forward.__annotations__
    return copy


class Scriptable(FlatWeights):
    """What TorchScript compiles in place of a layer's `forward`: one overload for each kind of input.

    Tuples and optionals stand in for lists, which the legacy ONNX exporter could not follow.
    """

    __overloads__ = {"forward": ["_script_padded", "_script_packed"]}  # noqa: RUF012

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if "forward" in vars(cls):
            cls.__overloads__ = {}  # they would silently replace a user's own forward

    def _script_layers(
        self, input: Tensor, batch_sizes: Tensor | None, batch: int, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # torch.jit.script has refused these already, but a ScriptModule's constructor does not ask.
        if self._has_options:
            raise RuntimeError("a scripted layer runs torch's own kernels, which lack this layer's options")
        self.check_input(input, batch_sizes)
        count, _, width = self.get_expected_hidden_size(input, batch_sizes)
        if h is None:
            h = input.new_zeros(count, batch, width)
        if c is None:
            c = input.new_zeros(count, batch, self.hidden_size)
        self.check_hidden_size(h, (count, batch, width))
        self.check_hidden_size(c, (count, batch, self.hidden_size))
        weights, both = self._list_of_weights(), self.bidirectional
        settings = self.bias, self.num_layers, self.dropout, self.training, both
        return torch_op(self.mode, input, batch_sizes, h, c, weights, *settings)

    def _script_tensor(
        self, input: Tensor, h: Tensor | None, c: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        unbatched = input.dim() == 2
        input = to_time_major(input, unbatched, self.batch_first)
        if h is not None:
            h = to_time_major(h, unbatched, False)
        if c is not None:
            c = to_time_major(c, unbatched, False)
        output, h_n, c_n = self._script_layers(input, None, input.size(1), h, c)
        output = from_time_major(output, unbatched, self.batch_first)
        return output, from_time_major(h_n, unbatched, False), from_time_major(c_n, unbatched, False)

    def _script_sequence(
        self, input: PackedSequence, h: Tensor | None, c: Tensor | None
    ) -> tuple[PackedSequence, Tensor, Tensor]:
        data, batch_sizes, order, inverse = input
        if h is not None and order is not None:
            h = h.index_select(1, order)
        if c is not None and order is not None:
            c = c.index_select(1, order)
        output, h_n, c_n = self._script_layers(data, batch_sizes, int(batch_sizes[0]), h, c)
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
