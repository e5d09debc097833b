"""One run of a stack of layers, as every route takes it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .schema import BIDIRECTIONAL, CELLS, MOST_STATES, SINGLE_STEP, Sizes, weights_of

_NO_STATES = (None,) * MOST_STATES
FIRST_WEIGHT = 1 + MOST_STATES  # among a call's operands


def in_slots(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """The ops have a slot for each state that any cell can have."""
    return (parts + _NO_STATES)[:MOST_STATES]


class Call(NamedTuple):
    """The forward op's arguments (csrc/binding/schema.h), with the states together."""

    input: Tensor
    weights: Sequence[Tensor]
    cell: int
    flags: int
    state: tuple[Any, ...] = ()  # a part that is missing or None is zeros
    batch_sizes: Tensor | None = None
    lengths: Tensor | None = None  # (B,), or a mask: (T, B) bool
    reset: Tensor | None = None
    dropout_mask: Tensor | None = None
    zoneout_seeds: Tensor | None = None
    zoneout: float = 0  # Dynamo would make 0.0 a symbol

    def op_arguments(self) -> tuple[Any, ...]:
        input, weights, cell, flags, state, *rest = self
        return input, weights, cell, flags, *in_slots(state), *rest

    def operands(self) -> list[Any]:
        """What can have a gradient, in the order of the backward op's `needs`."""
        return [self.input, *in_slots(self.state), *self.weights]

    def with_operands(self, operands: Sequence[Any]) -> "Call":
        return self._replace(
            input=operands[0], state=tuple(operands[1:FIRST_WEIGHT]), weights=operands[FIRST_WEIGHT:]
        )

    def map_state(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return self._replace(state=tuple(None if part is None else function(part) for part in self.state))

    def mask(self) -> Tensor | None:
        return self.lengths if self.lengths is not None and self.lengths.dtype == torch.bool else None

    def directions(self) -> int:
        return 2 if self.flags & BIDIRECTIONAL else 1

    def layers(self) -> int:
        return len(self.weights) // (len(weights_of(self.cell, self.flags)) * self.directions())

    def sizes(self) -> Sizes:
        """The first layer's."""
        gates, outputs = self.weights[1].shape
        return Sizes(self.weights[0].shape[1], outputs, gates // CELLS[self.cell].gates)

    def state_widths(self) -> list[int]:
        sizes = self.sizes()
        return [sizes.outputs] + [sizes.hidden] * (CELLS[self.cell].states - 1)

    def stems(self) -> list[str]:
        """One for each weight."""
        return (
            [weight.stem for weight in weights_of(self.cell, self.flags)] * self.layers() * self.directions()
        )

    def named_weights(self) -> list[dict[str, Tensor]]:
        """The weights by stem, for each layer and direction."""
        stems = [weight.stem for weight in weights_of(self.cell, self.flags)]
        starts = range(0, len(self.weights), len(stems))
        return [{stem: self.weights[start + i] for i, stem in enumerate(stems)} for start in starts]

    def layer(self, index: int, input: Tensor) -> "Call":
        """The call that runs one layer of this stack on `input`."""
        count, directions = len(self.weights) // self.layers(), self.directions()

        def own(stacked: Any) -> Any:
            return None if stacked is None else stacked[index * directions : (index + 1) * directions]

        return self.map_state(own)._replace(
            input=input,
            weights=self.weights[index * count : (index + 1) * count],
            dropout_mask=own(self.dropout_mask),
            zoneout_seeds=own(self.zoneout_seeds),
        )

    def as_sequence(self) -> "Call":
        """A Cell class's call as one step of a layer."""
        step = self.map_state(lambda part: part.unsqueeze(0))
        return step._replace(input=self.input.unsqueeze(0), flags=self.flags & ~SINGLE_STEP)


def call_of_op(
    input: Any, weights: Any, cell: Any, flags: Any, h0: Any = None, c0: Any = None, *rest: Any, **named: Any
) -> Call:
    return Call(input, weights, cell, flags, (h0, c0), *rest, **named)


# Takes a call, and returns the forward op's results.
Engine = Callable[[Call], Sequence[Tensor]]
