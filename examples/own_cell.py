"""Trains a cell of its own on real text, through fused_rnn.scan, and times it against the Python loop.

The text is Python's language reference, as shipped in the standard library's pydoc_data (Python Software
Foundation).
"""

import argparse
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fused_rnn

BATCH, LENGTH, EMBEDDING = 16, 100, 32


class MinimalGatedUnit(nn.Module):
    """One gate both forgets and resets (Zhou et al., 2016). Nothing in here knows of fused_rnn."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.candidate = nn.Linear(inputs + hidden, hidden), nn.Linear(inputs + hidden, hidden)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        f = torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        return torch.lerp(h, torch.tanh(self.candidate(torch.cat([x, f * h], 1))), f)


def python_loop(cell: nn.Module, input: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    return torch.stack([h := cell(x, h) for x in input]), h


def train(run: Callable[..., Any], text: Tensor, steps: int, hidden: int) -> None:
    torch.manual_seed(0)
    embedding, readout = nn.Embedding(256, EMBEDDING), nn.Linear(hidden, 256)
    cell = MinimalGatedUnit(EMBEDDING, hidden)
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, cell, readout]).parameters(), 1e-2, fused=True)
    windows, losses, start = text.unfold(0, LENGTH + 1, 1), [], time.perf_counter()
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))].T
        output, _ = run(cell, embedding(batch[:-1]), torch.zeros(BATCH, hidden))
        loss = F.cross_entropy(readout(output).flatten(0, 1), batch[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    pace = f"{1e3 * (time.perf_counter() - start) / steps:.1f} ms a step"
    print(f"{run.__name__:12} first loss {losses[0]:.4f}  last loss {losses[-1]:.4f}  {pace}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--hidden", type=int, default=64)
    options = parser.parse_args()
    if min(options.steps, options.hidden) < 1:
        parser.error("--steps and --hidden must be at least 1")
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    cell, frames = MinimalGatedUnit(EMBEDDING, options.hidden), torch.zeros(LENGTH, BATCH, EMBEDDING)
    print(fused_rnn.explain(cell, frames, torch.zeros(BATCH, options.hidden)))
    for run in (fused_rnn.scan, python_loop):
        train(run, text, options.steps, options.hidden)


if __name__ == "__main__":
    main()
