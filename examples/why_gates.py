"""Why gates matter: how far back the gradient reaches, and a task that needs it to reach far.

The task is the adding problem of Hochreiter and Schmidhuber (1997): report the sum of the two marked
values in a long random sequence. Always answering 1 gives a squared error of 1/6. Needs matplotlib.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import fused_rnn

HIDDEN = 32


def make_layer(cell: str) -> nn.RNNBase:
    layer = getattr(fused_rnn, cell)(2, HIDDEN)
    if cell != "RNN":  # the second gate keeps the old state (f in an LSTM, z in a GRU): start it open
        nn.init.constant_(layer.bias_hh_l0[HIDDEN : 2 * HIDDEN], 3.0)
    if cell == "LSTM":  # a GRU lets in only what it does not keep; an LSTM has its own gate for that
        nn.init.constant_(layer.bias_hh_l0[:HIDDEN], -3.0)
    return layer


def adding_problem(length: int, batch: int) -> tuple[Tensor, Tensor]:
    values, marks = torch.rand(length, batch), torch.zeros(length, batch)
    for start, stop in ((0, length // 4), (length // 4, length // 2)):
        marks[torch.randint(start, stop, (batch,)), torch.arange(batch)] = 1
    return torch.stack([values, marks], dim=2), (values * marks).sum(0)


def gradient_by_distance(layer: nn.RNNBase, length: int) -> Tensor:
    """The size of the last output's gradient with respect to the input 0, 1, 2, ... steps earlier."""
    input = adding_problem(length, 64)[0].requires_grad_()
    (gradient,) = torch.autograd.grad(layer(input)[0][-1].sum(), input)
    return gradient.double().norm(dim=2).mean(1).flip(0)


def train(layer: nn.RNNBase, length: int, steps: int) -> Tensor:
    """The error at each step. Every batch is new, so this is a held-out error too."""
    readout = nn.Linear(HIDDEN, 1)
    parameters = [*layer.parameters(), *readout.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=1e-2)
    errors = []
    for _ in range(steps):
        input, total = adding_problem(length, 64)
        error = F.mse_loss(readout(layer(input)[0][-1])[:, 0], total)
        optimizer.zero_grad()
        error.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        errors.append(error.item())
    return torch.tensor(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, default=Path("why_gates.png"))
    options = parser.parse_args()
    if options.length < 4 or options.steps < 20:
        parser.error("--length must be at least 4, and --steps at least 20")

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    reach, learning = figure.subplots(1, 2)
    for cell in ("RNN", "LSTM", "GRU"):
        torch.manual_seed(0)
        layer = make_layer(cell)
        gradient = gradient_by_distance(layer, options.length)
        errors = train(layer, options.length, options.steps).unfold(0, 20, 1).mean(1)
        reach.semilogy(gradient, label=cell)
        learning.semilogy(errors)
        print(f"{cell:4}  gradient at the first step {gradient[-1]:.1e}  final error {errors[-1]:.4f}")
    reach.set(title="Before training", xlabel="Steps back in time", ylabel="Size of the gradient")
    reach.legend()
    learning.set(title="The adding problem", xlabel="Training step", ylabel="Squared error")
    figure.savefig(options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
