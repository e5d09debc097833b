"""Holds the backward pass that keeps the rows' weight gradients apart to any test of the ordinary one."""

from contextlib import contextmanager

import pytest
import torch

from fused_rnn._ops import axes, kernels
from fused_rnn._ops.call import FIRST_WEIGHT
from fused_rnn._routes.per_sample import backward_by_row


def only_row(row, call, incoming):
    """The results' gradients, with zeros in the other rows."""
    if call.batch_sizes is None:
        rows = torch.arange(axes.steps_and_batch(call)[1]).unsqueeze(1)
        in_output = rows.unsqueeze(1) if axes.is_batch_first(call) else rows
    else:
        rows = torch.arange(call.batch_sizes[0]).unsqueeze(1)
        in_output = torch.cat([rows[:alive] for alive in call.batch_sizes])
    places = [in_output] + [rows] * (len(incoming) - 1)
    return tuple(g if g is None else g * (place == row) for g, place in zip(incoming, places, strict=True))


@contextmanager
def summed_by_row():
    """Weights get the sums of their rows' gradients. In float64, a few rows' are checked on the way."""
    plain, runs = kernels.backward, []

    def backward(call, dtype, saved, incoming, needs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernels, "backward", plain)
            gradients, by_row = backward_by_row(needs[FIRST_WEIGHT:], call, dtype, saved, incoming, needs)
        batch = len(by_row[0]) if by_row and call.input.dtype == torch.float64 else 0
        for row in range(batch)[:: -max(1, batch // 2)]:
            alone = plain(call, dtype, saved, only_row(row, call, incoming), needs)[-len(by_row) :]
            for rows, expected in zip(by_row, alone, strict=True):
                assert (rows[row] - expected).norm() <= 1e-11 * (1 + expected.norm())
        runs.append(None)
        return gradients

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "backward", backward)
        yield
    assert runs
