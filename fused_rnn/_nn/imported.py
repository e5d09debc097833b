"""Layers with what Keras and ONNX do around the recurrence: reversed time, merged directions, stored states.

Pickles name these classes, so they stay in this module.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._ops import axes, schema
from .._ops.frontend import Lengths, State, join_state
from .._ops.marks import as_marks, check_marks
from .layer_base import FusedLayer
from .layers import GRU, LSTM, RNN

# Each addition, and the value with which it does nothing.
ADDITIONS: dict[str, Any] = {
    "reverse": False,  # ONNX's: each row is read from its last step to its first
    "go_backwards": False,  # Keras's: that, and the output is in reverse order too
    "merge_mode": "concat",
    "input_dropout": 0.0,  # in training, with one mask for all steps
}
STORED = ("initial_h", "initial_c", "sequence_lens")  # buffers or None, for calls without `hx` or `lengths`
MERGES: dict[str | None, Callable[[Tensor, Tensor], Any]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "ave": lambda forward, backward: (forward + backward) / 2,
    None: lambda forward, backward: (forward, backward),
}


class ImportedLayer(FusedLayer):
    _settings = (*FusedLayer._settings, *ADDITIONS, *STORED)  # type: ignore[assignment]
    reverse: bool
    go_backwards: bool
    merge_mode: str | None
    input_dropout: float
    initial_h: Tensor | None
    initial_c: Tensor | None
    sequence_lens: Tensor | None

    def _add_parameters(self, flags: int) -> None:
        self.__dict__.update(ADDITIONS)
        for name in STORED:
            self.register_buffer(name, None)
        super()._add_parameters(flags)

    def _additions(self) -> dict[str, Any]:
        """Those in use."""
        used = {name: value for name, idle in ADDITIONS.items() if (value := getattr(self, name)) != idle}
        return used | {name: "stored" for name in STORED if getattr(self, name) is not None}

    def _lacking_in_torch(self) -> list[str]:
        return [*self._additions(), *super()._lacking_in_torch()]

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(
            f", {name}={value}" for name, value in self._additions().items()
        )

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Any, ...]:
        is_reversed = self.reverse or self.go_backwards
        if isinstance(input, PackedSequence):
            raise ValueError(f"{self} takes no PackedSequence: pass padded input and `lengths`")
        if input.dim() not in (2, 3):
            raise ValueError(f"Expected input to be 2D or 3D, got {input.dim()}D instead")
        if is_reversed and (reset is not None or return_states):
            raise ValueError("reset and return_states cannot be used with a layer that runs in reverse")
        layout = input.dim() == 2, self.batch_first
        lengths = self.sequence_lens if lengths is None else lengths

        steps = axes.to_time_major(input, *layout)
        if hx is None and self.initial_h is not None:
            hx = self._stored_state(steps.shape[1], unbatched=layout[0])
        if self.training and self.input_dropout:
            steps = steps * F.dropout(steps.new_ones(steps.shape[1:]), self.input_dropout)
        if is_reversed:
            steps = _reverse_rows(steps, lengths)
        if is_reversed and (mask := as_marks(mask, "mask", input)) is not None:
            check_marks(mask, "mask", input.shape[:-1])
            marks = _reverse_rows(axes.to_time_major(mask.unsqueeze(-1), *layout), lengths)
            mask = axes.from_time_major(marks, *layout).squeeze(-1)
        output, *states = super().forward(
            axes.from_time_major(steps, *layout),
            hx,
            lengths=lengths,
            reset=reset,
            mask=mask,
            return_states=return_states,
        )
        if is_reversed and not (self.go_backwards and lengths is None):  # there the two flips cancel
            steps = _reverse_rows(axes.to_time_major(output, *layout), lengths)
            output = axes.from_time_major(steps.flip(0) if self.go_backwards else steps, *layout)
        if self.merge_mode != "concat":
            output = MERGES[self.merge_mode](*output.chunk(2, -1))
        return output, *states

    def _stored_state(self, batch: int, unbatched: bool) -> State:
        """One that was stored for a single row serves every row."""
        parts: list[Any] = [self.initial_h, self.initial_c][: schema.CELLS[self._cell()].states]
        parts = [part.expand(-1, batch, -1) if part.shape[1] == 1 else part for part in parts]
        return join_state([axes.from_time_major(part, unbatched, False) for part in parts])


def _reverse_rows(steps: Tensor, lengths: Lengths | None) -> Tensor:
    """`steps` is (T, B, size). Each row's padding stays behind it."""
    if lengths is None:
        return steps.flip(0)
    ends = torch.as_tensor(lengths, device=steps.device).long().reshape(-1)
    if ends.shape[0] != steps.shape[1]:
        return steps  # the layer refuses such lengths, as it does those out of range
    times = torch.arange(steps.shape[0], device=steps.device).unsqueeze(1)
    sources = torch.where(times < ends, ends - 1 - times, times).clamp(max=steps.shape[0] - 1)
    return steps.gather(0, sources.unsqueeze(2).expand_as(steps))


class ImportedLSTM(ImportedLayer, LSTM):  # type: ignore[misc]
    pass


class ImportedGRU(ImportedLayer, GRU):  # type: ignore[misc]
    pass


class ImportedRNN(ImportedLayer, RNN):  # type: ignore[misc]
    pass
