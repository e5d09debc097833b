"""A Stream for many clients: some rows at a time, and copies on the same weights."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from accuracy import assert_same_bits
from hostile import relative_error

from fused_rnn import GRU, LSTM, GRUCell, Stream
from fused_rnn._native import force_plan, instruction_sets

ERRORS = {"float32": 2e-6, "tf32": 3e-4, "bfloat16": 6e-3, "int8": 2e-2}


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize(
    "make",
    [lambda: LSTM(70, 90, 3, proj_size=50, peephole=True), lambda: GRU(70, 65, 2, reset_after=False)],
    ids=["lstm", "gru"],
)
def test_rows_at_their_own_pace_follow_the_layer(make, precision):
    layer, draw, batch = make(), random.Random(0), 40
    stream, sent, replies = Stream(layer, batch, precision), *([[] for _ in range(batch)] for _ in range(2))
    for count, steps in [(1, 1), (4, 1), (4, 3), (40, 1), (33, 1), (4, 1), (32, 1), (7, 40), (1, 1)]:
        rows, chunk = draw.sample(range(batch), count), torch.randn(steps, count, 70)
        output = stream(chunk, rows) if steps > 1 else stream(chunk[0], rows=rows)[None]
        for index, row in enumerate(rows):
            sent[row].append(chunk[:, index])
            replies[row].append(output[:, index])
    last = torch.randn(batch, 70)
    outputs, exact = stream(last), layer.double()
    got = torch.cat([part for row in range(batch) for part in (*replies[row], outputs[row, None])])
    wanted = torch.cat([exact(torch.cat([*sent[row], last[row, None]]).double())[0] for row in range(batch)])
    assert relative_error(got, wanted) < ERRORS[precision]


MASK = [False, True, False, True]


@pytest.mark.parametrize(
    "rows",
    [
        *[(1, 3), [1, -1], range(1, 4, 2), slice(1, 4, 2), [np.int64(1), 3], MASK],
        *[np.array([3, 0, 1])[::-2], np.array([1, 3], np.int32), np.array(MASK)],
        *[torch.tensor([1, 0, 3])[::2], torch.tensor(MASK), torch.tensor(MASK).byte()],
    ],
    ids=repr,
)
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])
def test_ways_to_name_rows(form, rows):
    cell, h, frame = GRUCell(5, 6), torch.randn(4, 6), torch.randn(2, 5)
    stream = Stream(cell, 4)
    stream.state = h
    output = stream(form(frame), rows)
    assert type(output) is type(form(frame))
    torch.testing.assert_close((torch.as_tensor(output), stream.state[1::2]), (cell(frame, h[1::2]),) * 2)
    assert_same_bits(stream.state[::2], h[::2])


@pytest.mark.parametrize("rows", [[], np.zeros(3, bool), torch.zeros(0, dtype=torch.int64)], ids=repr)
def test_no_rows(rows):
    assert Stream(GRU(5, 6), 3)(torch.zeros(0, 5), rows).shape == (0, 6)


@pytest.mark.parametrize(
    ("rows", "error", "cause"),
    [
        ([0, 0], ValueError, "at most once"),
        ([2, -1], ValueError, "at most once"),
        ([0, 3], IndexError, "3 rows"),
        ([0, 2**70], IndexError, "3 rows"),
        ([0.0, 1.0], IndexError, "numbers or a mask"),
        (np.array([True, True]), IndexError, "3 rows"),
        ([1], ValueError, r"shape \(1, 5\)"),
        (torch.ones(3, dtype=torch.bool), ValueError, r"shape \(3, 5\)"),
    ],
    ids=repr,
)
def test_wrong_rows_change_nothing(rows, error, cause):
    stream, frame = Stream(LSTM(5, 6), 3), torch.randn(2, 5)
    stream(frame, [2, 0])
    twin = copy.copy(stream)
    with pytest.raises(error, match=cause):
        stream(frame, rows)
    assert_same_bits((stream(frame, [0, 2]), stream.state), (twin(frame, [0, 2]), twin.state))


@pytest.mark.parametrize("precision", ERRORS)
def test_copies_share_the_weights_between_threads_and_pickles_keep_the_bits(precision):
    stream, frames = Stream(LSTM(200, 200, 2), 2, precision), torch.randn(4, 20, 2, 200)
    stream(frames[0, 0])
    twins = [copy.copy(stream) for _ in frames]
    assert all(twin._weights is stream._weights for twin in twins)

    def run(stream, frames):
        return torch.stack([stream(frame) for frame in frames])

    wanted = [run(pickle.loads(pickle.dumps(stream)), own) for own in frames]
    del stream
    with ThreadPoolExecutor(len(twins)) as threads:
        assert_same_bits(list(threads.map(run, twins, frames)), wanted)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("hidden", [37, 48, 203])
def test_weights_that_are_packed_once_serve_every_plan(hidden, instruction_set):
    layer, frames = GRU(50, hidden), torch.randn(3, 15, 50)
    wanted = copy.deepcopy(layer).double()(frames.double())[0]
    for precision in ("float32", "tf32", "int8"):
        for packed_for, plan in product(
            [1, 2, 9], [{"unit_slices": 2}, {"unit_slices": 3}, {"block_rows": 7, "row_teams": 1}]
        ):
            with force_plan(instruction_set, unit_slices=packed_for):
                stream = pickle.loads(pickle.dumps(Stream(layer, 15, precision)))
            with force_plan(narrow=True, **plan):
                assert relative_error(stream(frames), wanted) < ERRORS[precision]


def test_a_tf32_stream_rounds_but_not_an_outlier_s_row():
    layer, frame = GRU(256, 256), torch.randn(1, 3, 256)
    frame[0, 1, 7] = 1e4
    with force_plan(narrow=True):
        output = Stream(layer, 3, "tf32")(frame)
    errors = list(map(relative_error, output[0], layer.double()(frame.double())[0][0]))
    assert errors[1] < 1e-5 and max(errors) < 3e-4
    assert errors[0] > 3e-5 or "avx2" not in instruction_sets()


def test_a_stream_holds_its_weights_once():
    layer = LSTM(90, 330)
    held = sum(weight.packed.bytes for weight in Stream(layer)._weights[:2])
    assert held < 1.05 * (layer.weight_ih_l0.nbytes + layer.weight_hh_l0.nbytes)
