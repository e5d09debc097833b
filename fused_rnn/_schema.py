"""The ops' vocabulary in Python: the numbers of csrc/binding/schema.h, the weights' order, one call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

RNN_TANH, RNN_RELU, LSTM, GRU, GRU_RESET_BEFORE = range(5)
GATES = (1, 1, 4, 3, 3)  # by cell kind
FAMILY = ("RNN", "RNN", "LSTM", "GRU", "GRU")

BIAS = 1
BIDIRECTIONAL = 2
PROJECTION = 4
PEEPHOLES = 8
LAYER_NORM = 16
SAVE = 32
RECOMPUTE = 64
RETURN_STATES = 128
ALLOW_TF32 = 256
SINGLE_STEP = 512

CHECKPOINT_STEPS = 8

# Runs a stack of layers: takes the forward op's arguments and returns its results.
Engine = Callable[..., Sequence[Tensor]]


def weight_shapes(
    cell: int, flags: int, input_size: int, hidden_size: int, output_size: int
) -> dict[str, tuple[int, ...]]:
    """One direction's parameters, without the `_l{k}` suffix, in the ops' order."""
    gates = GATES[cell] * hidden_size
    shapes: dict[str, tuple[int, ...]] = {"weight_ih": (gates, input_size), "weight_hh": (gates, output_size)}
    if flags & BIAS:
        shapes["bias_ih"] = shapes["bias_hh"] = (gates,)
    if flags & PROJECTION:
        shapes["weight_hr"] = (output_size, hidden_size)
    if flags & PEEPHOLES:
        shapes["weight_ch"] = (3 * hidden_size,)
    if flags & LAYER_NORM:
        shapes["ln_gain_ih"] = shapes["ln_gain_hh"] = (gates,)
        if cell == LSTM:
            shapes["ln_gain_c"] = shapes["ln_shift_c"] = (hidden_size,)
    return shapes


def weight_stems(cell: int, flags: int) -> list[str]:
    return list(weight_shapes(cell, flags, 0, 0, 0))


def name_suffixes(flags: int, layers: int) -> list[str]:
    """What follows a stem in a parameter's name, for each layer and direction."""
    if flags & SINGLE_STEP:
        return [""]
    directions = ("", "_reverse") if flags & BIDIRECTIONAL else ("",)
    return [f"_l{layer}{direction}" for layer in range(layers) for direction in directions]


def weight_names(cell: int, flags: int, layers: int) -> list[str]:
    stems = weight_stems(cell, flags)
    return [stem + suffix for suffix in name_suffixes(flags, layers) for stem in stems]


class Call(NamedTuple):
    """The forward op's arguments, by name. The eager path passes them bare, to save time."""

    input: Tensor
    weights: Sequence[Tensor]
    cell: int
    flags: int
    h0: Tensor | None = None
    c0: Tensor | None = None
    batch_sizes: Tensor | None = None
    lengths: Tensor | None = None
    reset: Tensor | None = None
    dropout_mask: Tensor | None = None
    zoneout_seeds: Tensor | None = None
    zoneout: float = 0  # Dynamo would make 0.0 a symbol

    def directions(self) -> int:
        return 2 if self.flags & BIDIRECTIONAL else 1

    def layers(self) -> int:
        return len(self.weights) // (len(weight_stems(self.cell, self.flags)) * self.directions())

    def hidden_size(self) -> int:
        return self.weights[1].shape[0] // GATES[self.cell]

    def output_size(self) -> int:
        return self.weights[1].shape[1]

    def named_weights(self) -> list[dict[str, Tensor]]:
        """The weights by stem, for each layer and direction."""
        stems = weight_stems(self.cell, self.flags)
        starts = range(0, len(self.weights), len(stems))
        return [{stem: self.weights[start + i] for i, stem in enumerate(stems)} for start in starts]

    def layer(self, index: int, input: Tensor) -> "Call":
        """The call that runs one layer of this stack on `input`."""
        count, directions = len(self.weights) // self.layers(), self.directions()

        def own(stacked: Tensor | None) -> Tensor | None:
            return None if stacked is None else stacked[index * directions : (index + 1) * directions]

        return self._replace(
            input=input,
            weights=self.weights[index * count : (index + 1) * count],
            h0=own(self.h0),
            c0=own(self.c0),
            dropout_mask=own(self.dropout_mask),
            zoneout_seeds=own(self.zoneout_seeds),
        )

    def as_sequence(self) -> "Call":
        """A Cell class's call as one step of a layer."""
        return self._replace(
            input=self.input.unsqueeze(0),
            flags=self.flags & ~SINGLE_STEP,
            h0=None if self.h0 is None else self.h0.unsqueeze(0),
            c0=None if self.c0 is None else self.c0.unsqueeze(0),
        )
