"""The CPU's backward pass with the rows' weight gradients kept apart."""

import pytest
import torch
from accuracy import assert_accurate
from by_row import summed_by_row
from problems import ALL_OPTIONS, DTYPES, Problem, dtype_name, each_cell_with


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_every_option(dtype):
    for problem in each_cell_with(["no_state", "packed bidirectional transposed", ALL_OPTIONS], batch=9):
        with summed_by_row():
            assert_accurate(problem.using(dtype=dtype))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("lstm", frozenset(["lengths", "bidirectional", "recompute"]), steps=140, batch=35),
        Problem("gru", steps=1, batch=40, inputs=100, hidden=100),  # in recycled pages
        Problem("rnn_tanh", steps=70, batch=16, inputs=2, hidden=2),  # else with lanes across the batch
    ],
    ids=str,
)
def test_several_chunks_and_blocks_as_planned(problem):
    with summed_by_row():
        assert_accurate(problem.using(dtype=torch.float64))
