"""What is measured: the grid, layers from published models, and seeded random shapes."""

import itertools
import math
import random
from dataclasses import dataclass

import torch

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
CELLS = tuple(GATES)


@dataclass(frozen=True)
class Case:
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    directions: int = 1
    mode: str = "training"  # or "inference", "cell" (a Cell class's step), "stream"
    dtype: str = "float32"
    variant: str = ""  # an option, or a condition of the machine
    source: str = "grid"  # or "random", "custom", or a published model's name

    def __str__(self) -> str:
        parts = [
            "" if self.source in ("grid", "random", "custom") else f"{self.source}:",
            f"{self.cell.upper()} {self.inputs}>{self.hidden}",
            f"x{self.layers}" if self.layers > 1 else "",
            "bi" if self.directions == 2 else "",
            f"T{self.steps} B{self.batch}",
            self.mode,
            "" if self.dtype == "float32" else self.dtype,
            self.variant,
        ]
        return " ".join(filter(None, parts))

    @property
    def group(self) -> str:
        return self.source if self.source in ("grid", "random", "custom") else "published"

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def ragged(self) -> bool:
        return self.variant in ("lengths", "packed")

    @property
    def lengths(self) -> list[int]:
        """Ragged rows are spread evenly from the full length down, so they fill about half of the batch."""
        shortening = self.steps / self.batch if self.ragged else 0
        return [self.steps - int(row * shortening) for row in range(self.batch)]

    @property
    def recurrent_weights(self) -> int:
        """The elements of one layer's W_hh, over its directions."""
        return self.directions * GATES[self.cell] * self.hidden**2

    @property
    def weights(self) -> int:
        widths = self.inputs + (self.layers - 1) * self.directions * self.hidden
        return self.recurrent_weights * widths // self.hidden + self.layers * self.recurrent_weights

    @property
    def flops(self) -> int:
        """Of the matrix products. Training counts as three forward passes."""
        return 2 * self.weights * sum(self.lengths) * (3 if self.training else 1)


def grid(device: str) -> list[Case]:
    hidden, batches, steps = [32, 64, 128, 256, 512, 1024], [1, 16, 64], [1, 100]
    if device == "cuda":
        hidden, batches, steps = [*hidden, 2048], [*batches, 256], [*steps, 512]
    return [Case(cell, t, b, h, h) for cell, t, b, h in itertools.product(CELLS, steps, batches, hidden)]


def random_shapes(device: str, seed: int, count: int) -> list[Case]:
    """Sizes are log-uniform. Shapes that would take seconds a call are drawn again."""
    generator = random.Random(seed)
    widest, most_flops = (2048, 1e13) if device == "cuda" else (1024, 6e10)

    def size(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    cases: list[Case] = []
    while len(cases) < count:
        case = Case(
            cell=CELLS[len(cases) % len(CELLS)],
            steps=size(4, 600),
            batch=size(1, 256),
            inputs=size(4, 1024),
            hidden=size(8, widest),
            layers=generator.choice([1, 1, 2, 3]),
            directions=generator.choice([1, 1, 2]),
            source="random",
        )
        if case.flops <= most_flops:
            cases.append(case)
    return cases


CLEANRL = Case("lstm", 128, 2, 512, 128, variant="reset", source="CleanRL PPO")

_PUBLISHED = [
    Case("lstm", 589, 32, 60, 128, layers=2, directions=2, mode="inference", source="pyannote"),
    Case("lstm", 300, 1, 640, 256, directions=2, mode="inference", variant="packed", source="Kokoro"),
    Case("lstm", 365, 256, 31, 128, source="NeuralHydrology"),
]
_PUBLISHED_CPU = [
    Case("lstm", 1, 1, 128, 128, mode="stream", source="Silero VAD"),
    Case("gru", 1, 1, 256, 256, layers=3, mode="stream", source="DeepFilterNet"),
    Case("lstm", 1, 1, 768, 768, layers=2, mode="stream", source="Demucs"),
    Case("gru", 33, 1, 8, 4, directions=2, mode="inference", source="GTCRN"),
]
_PUBLISHED_CUDA = [
    Case("gru", 2000, 192, 256, 256, source="RNNoise"),
    Case("lstm", 250, 520, 128, 128, directions=2, source="DPRNN"),
    Case("lstm", 70, 80, 1150, 1150, source="AWD-LSTM"),
    Case("lstm", 1666, 96, 1024, 1024, mode="inference", dtype="float16", source="Bonito"),
    # cuDNN's own persistent kernel at its best
    Case("lstm", 1024, 16, 768, 768, dtype="float16", source="FlashRNN"),
    Case("lstm", 1024, 16, 768, 768, mode="inference", dtype="float16", source="FlashRNN"),
]


def published(device: str, mode: str) -> list[Case]:
    cases = _PUBLISHED + (_PUBLISHED_CUDA if device == "cuda" else _PUBLISHED_CPU)
    return [case for case in cases if case.mode == mode]
