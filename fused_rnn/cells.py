"""Cells in plain PyTorch for `fused_rnn.scan`. They know nothing of it, and serve as examples.

With `input_size=None` a cell has no input matrix, and takes its gates' inputs ready-made. The caller can then
compute them for all steps at once, with a batch norm or a convolution.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._scan.scan import block_linear

__all__ = ["IndRNNCell", "LiGRUCell", "SLSTMCell"]


class _Cell(nn.Module):
    def __init__(
        self, input_size: int | None, hidden_size: int, gates: int, recurrent: tuple[int, ...], **factory: Any
    ) -> None:
        super().__init__()
        if hidden_size < 1 or (input_size is not None and input_size < 1):
            raise ValueError(
                f"sizes must be positive, got input_size={input_size}, hidden_size={hidden_size}"
            )
        self.input_size, self.hidden_size = input_size, hidden_size
        width = gates * hidden_size
        self.weight_ih = (
            None if input_size is None else nn.Parameter(torch.empty(width, input_size, **factory))
        )
        self.weight_hh = nn.Parameter(torch.empty(recurrent, **factory))
        self.bias = nn.Parameter(torch.empty(width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight_ih is not None:
            nn.init.xavier_uniform_(self.weight_ih)
        nn.init.zeros_(self.bias)

    def _gate_inputs(self, input: Tensor) -> Tensor:
        width = self.input_size or len(self.bias)
        if input.dim() != 2 or input.shape[1] != width:
            raise ValueError(
                f"{type(self).__name__} takes input of shape (B, {width}), got {tuple(input.shape)}"
            )
        return input + self.bias if self.weight_ih is None else F.linear(input, self.weight_ih, self.bias)

    def _zeros(self, input: Tensor) -> Tensor:
        return input.new_zeros(len(input), self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class SLSTMCell(_Cell):
    """The sLSTM of xLSTM (Beck et al., 2024): exponential gates, and one block of recurrent weights per head.

    The state is (h, c, n, m): output, cell, normaliser and stabiliser. It starts at zeros. The gates' inputs
    are in the order i, f, z, o, each `hidden_size` wide; a head's rows of `weight_hh` are in that order too.
    """

    def __init__(
        self, input_size: int | None, hidden_size: int, heads: int = 1, device: Any = None, dtype: Any = None
    ) -> None:
        if heads < 1 or hidden_size % heads:
            raise ValueError(f"heads must divide hidden_size, got {heads} and {hidden_size}")
        self.heads, units = heads, hidden_size // heads
        super().__init__(input_size, hidden_size, 4, (heads, 4 * units, units), device=device, dtype=dtype)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        bound = 1 / math.sqrt(self.weight_hh.shape[2])
        self.weight_hh.uniform_(-bound, bound)
        self.bias.view(4, self.heads, -1)[1] = torch.linspace(3, 6, self.hidden_size // self.heads)

    def forward(self, input: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, ...]:
        h, c, n, m = (self._zeros(input),) * 4 if state is None else state
        recurrent = block_linear(h, self.weight_hh).unflatten(2, (4, -1)).transpose(1, 2).flatten(1)
        i, f, z, o = (self._gate_inputs(input) + recurrent).chunk(4, 1)
        log_f = F.logsigmoid(f) + m
        m = torch.where(n == 0, i, torch.maximum(log_f, i))  # so that n is at least 1 from the first step on
        i, f = torch.exp(i - m), torch.exp(torch.where(n == 0, 0, log_f - m))
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, heads={self.heads}"


class LiGRUCell(_Cell):
    """The light GRU (Ravanelli et al., 2018): no reset gate, and relu. The gates are in the order z, n.

    The paper batch-normalises the input's products: do that outside, with `input_size=None`.
    """

    def __init__(
        self, input_size: int | None, hidden_size: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(
            input_size, hidden_size, 2, (2 * hidden_size, hidden_size), device=device, dtype=dtype
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        wide = torch.empty_like(self.weight_hh, dtype=torch.float32)  # QR takes no 16-bit floats
        self.weight_hh.copy_(nn.init.orthogonal_(wide))

    def forward(self, input: Tensor, state: Tensor | None = None) -> Tensor:
        h = self._zeros(input) if state is None else state
        z, n = (self._gate_inputs(input) + F.linear(h, self.weight_hh)).chunk(2, 1)
        z = torch.sigmoid(z)
        return z * h + (1 - z) * torch.relu(n)


class IndRNNCell(_Cell):
    """The independently recurrent cell (Li et al., 2018): each unit sees only its own past, and relu.

    Over T steps the paper keeps `weight_hh` within 2 ** (1 / T) in size, by clamping it after each update.
    """

    def __init__(
        self, input_size: int | None, hidden_size: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, 1, (hidden_size,), device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_hh, 0, 1)

    def forward(self, input: Tensor, state: Tensor | None = None) -> Tensor:
        h = self._zeros(input) if state is None else state
        return torch.relu(self._gate_inputs(input) + self.weight_hh * h)
