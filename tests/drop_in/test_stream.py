import copy
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_rnn
from fused_rnn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, Stream, reference
from fused_rnn._native import force_plan, instruction_sets

LAYERS = {
    "lstm": lambda: LSTM(7, 37, 3),
    "projected": lambda: LSTM(7, 37, 2, proj_size=18, bias=False),
    "peephole and norm": lambda: LSTM(7, 37, 2, peephole=True, layer_norm=True),
    "zoneout and dropout": lambda: LSTM(7, 37, 2, dropout=0.5, zoneout=0.2, recurrent_dropout=0.5),
    "gru": lambda: GRU(7, 37, 2, batch_first=True, recompute=True),
    "gru norm": lambda: GRU(7, 37, layer_norm=True),
    "reset before": lambda: GRU(7, 37, 2, reset_after=False),
    "tanh": lambda: RNN(7, 37),
    "relu": lambda: RNN(7, 37, 2, nonlinearity="relu"),
}


def expected(layer, frames, weights=None):
    """The float64 reference's output and state, time-major."""
    options = {
        name: getattr(layer, name)
        for name in ("reset_after", "nonlinearity", "zoneout")
        if hasattr(layer, name)
    }
    weights = {name: value.double() for name, value in (weights or layer.state_dict()).items()}
    return getattr(reference, type(layer).__name__.lower())(frames.double(), weights, **options)


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-5, atol=1e-5, check_dtype=False)


def run_mixed(stream, frames):
    """Frames and chunks, tensors and arrays, in turn."""
    parts = [stream(frames[0])[None], stream(frames[1:4]), stream(frames[4:5])]
    parts += [torch.from_numpy(stream(frames[5].numpy()))[None], torch.from_numpy(stream(frames[6:].numpy()))]
    return torch.cat(parts)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("batch", [1, 11])
@pytest.mark.parametrize("name", LAYERS)
def test_follows_the_reference(name, batch, precision):
    layer, frames = LAYERS[name](), torch.randn(9, batch, 7)
    stored = {key: value.to(getattr(torch, precision)) for key, value in layer.state_dict().items()}
    stream = Stream(layer, batch, precision)
    output = run_mixed(stream, frames)
    assert output.dtype == torch.float32
    assert_close((output, stream.state), expected(layer, frames, stored))


@pytest.mark.parametrize("batch", [1, 11, 129])
@pytest.mark.parametrize("name", LAYERS)
def test_chunks_of_any_lengths_in_any_order(name, batch):
    """Short chunks share one plan and its buffers. Long ones get their own."""
    lengths = [2, 32, 1, 33, 23, 24, 7, 1, 2]
    layer, frames = LAYERS[name]().double(), torch.randn(sum(lengths), batch, 7).double()
    stream = Stream(layer, batch)
    output = torch.cat([stream(chunk) for chunk in frames.split(lengths)])
    torch.testing.assert_close((output, stream.state), expected(layer, frames), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(
    "plan", [{"unit_slices": 2}, {"row_teams": 2, "block_rows": 2, "packed": True}], ids=str
)
def test_every_plan(instruction_set, plan):
    layer, frames = LAYERS["peephole and norm"](), torch.randn(9, 5, 7)
    with force_plan(instruction_set, **plan):
        assert_close(run_mixed(Stream(layer, 5), frames), expected(layer, frames)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: LSTMCell(7, 20, peephole=True, layer_norm=True),
        lambda: GRUCell(7, 20, bias=False, reset_after=False),
        lambda: RNNCell(7, 20, nonlinearity="relu"),
        lambda: nn.LSTMCell(7, 20),
    ],
)
def test_cells(make):
    cell, state = make(), None
    stream = Stream(cell, 2)
    for frame in torch.randn(4, 2, 7):
        state = cell(frame, state)
        assert_close(stream(frame), state[0] if isinstance(state, tuple) else state)
        assert_close(stream.state, state)


def test_takes_a_torch_layer_and_leaves_it_one():
    layer, frames = nn.GRU(7, 20, 2), torch.randn(9, 1, 7)
    assert_close(run_mixed(Stream(layer), frames), layer(frames)[0])
    assert type(layer) is nn.GRU


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_layers_of_other_dtypes_take_their_own_frames(dtype):
    layer, frames = LSTM(7, 20, dtype=dtype), torch.randn(6, 1, 7, dtype=dtype)
    stream = Stream(layer)
    output = torch.stack([stream(frame) for frame in frames])
    exact = {"rtol": 1e-13, "atol": 1e-13} if dtype == torch.float64 else {}
    torch.testing.assert_close(output, expected(layer, frames)[0].to(dtype), **exact)


def test_is_a_snapshot_and_never_overwrites_what_it_returned():
    layer, frames = LSTM(7, 20), torch.randn(4, 1, 7)
    wanted = expected(layer, frames)[0]
    stream = Stream(layer)
    for parameter in layer.parameters():
        parameter.data.zero_()
    outputs = [stream(frames[0]), stream(frames[1].numpy())]
    state = stream.state
    before = copy.deepcopy(state)
    outputs += [stream(frames[2]), stream(frames[3].numpy())]
    assert_close(torch.stack([torch.as_tensor(output) for output in outputs]), wanted)
    assert_close(state, before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda layer, name: parametrize.register_parametrization(layer, name, nn.Dropout()),
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
@pytest.mark.parametrize("kind", [GRU, nn.GRU])
def test_derived_weights_are_current_and_those_of_eval_mode(wrap, kind):
    layer, frames = wrap(kind(7, 20), "weight_hh_l0"), torch.randn(5, 1, 7)
    for parameter in layer.parameters():
        parameter.data *= 2
    before = copy.deepcopy(layer.state_dict())
    stream = Stream(layer)
    assert all(module.training for module in layer.modules())
    assert isinstance(layer, GRU) == (kind is GRU)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert_close(stream(frames), layer.eval()(frames)[0])


def test_state_is_set_and_reset():
    layer, frames = LSTM(7, 20, 2), torch.randn(3, 4, 7)
    h, c = torch.randn(2, 2, 4, 20)
    with torch.inference_mode():
        stream = Stream(layer, 4)
    stream.state = h, c.numpy()
    assert_close(stream(frames), layer(frames, (h, c))[0])
    mask = torch.tensor([False, True, False, True])
    for rows in ([1, 3], (1, -1), mask, mask.numpy(), mask.byte(), slice(3, 0, -2), torch.tensor([3, 1])):
        stream.state = h, c
        stream.reset(rows)
        assert_close(stream.state, (h * ~mask[:, None], c * ~mask[:, None]))
    for rows, zeroed in (([], 0), (2, 1), (torch.tensor([2]), 1), (torch.tensor([False] * 4), 0), (None, 4)):
        stream.state = h, c
        stream.reset(rows)
        assert sum(not stream.state[1][:, row].any() for row in range(4)) == zeroed


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_a_mask_of_one_row_is_a_mask(done, form):
    stream = Stream(GRU(7, 20))
    stream.state = torch.ones(1, 1, 20)
    stream.reset(form([done]))
    assert_close(stream.state, torch.full((1, 1, 20), float(not done)))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: x.numpy().astype(">f4"),
        lambda x: np.frombuffer(b"\0" + x.numpy().tobytes(), np.float32, offset=1).reshape(3, 7),
    ],
)
def test_any_memory_layout(view):
    layer, frames = GRU(7, 20), torch.randn(2, 3, 7)
    stream = Stream(layer, 3)
    stream(frames[0])
    assert_close(torch.as_tensor(stream(view(frames[1]))), layer(frames)[0][1])


@pytest.mark.parametrize(
    ("frame", "error", "cause"),
    [
        (torch.zeros(2, 8), ValueError, r"shape \(2, 7\).*got shape \(2, 8\)"),
        (np.zeros((3, 7), np.float32), ValueError, "shape"),
        (torch.zeros(7), ValueError, "shape"),
        (torch.zeros(0, 2, 7), ValueError, "one or more"),
        (np.zeros((2, 7)), ValueError, "float64"),
        (torch.zeros(2, 7, dtype=torch.int32), ValueError, "int32"),
        (torch.zeros(2, 7, device="meta"), ValueError, "CPU"),
        ([[0.0] * 7] * 2, TypeError, "list"),
    ],
)
def test_a_wrong_frame_changes_nothing(frame, error, cause):
    stream = Stream(LSTM(7, 20), 2)
    stream(torch.randn(2, 7))
    before = stream.state
    with pytest.raises(error, match=cause):
        stream(frame)
    torch.testing.assert_close(stream.state, before, rtol=0, atol=0)


def test_a_wrong_state_or_row_changes_nothing():
    stream = Stream(LSTM(7, 20), 2)
    stream(torch.randn(2, 7))
    before = stream.state
    with pytest.raises(ValueError, match=r"c must .* shape \(1, 2, 20\)"):
        stream.state = torch.zeros(1, 2, 20), torch.zeros(1, 1, 20)
    with pytest.raises(ValueError, match="pair"):
        stream.state = torch.zeros(1, 2, 20)
    with pytest.raises(IndexError):
        stream.reset([0, 2])
    torch.testing.assert_close(stream.state, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: Stream(LSTM(3, 4, bidirectional=True)), ValueError, "bidirectional"),
        (lambda: Stream(LSTM(3, 4), batch_size=0), ValueError, "batch_size"),
        (lambda: Stream(LSTM(3, 4), precision="int8"), ValueError, "precision"),
        (lambda: Stream(LSTM(3, 4, device="meta")), ValueError, "meta"),
        (lambda: Stream(nn.Linear(3, 4)), TypeError, "Linear"),
        (lambda: Stream(type("Mine", (nn.GRU,), {})(3, 4)), TypeError, "derive it from fused_rnn's"),
    ],
)
def test_refuses_what_it_cannot_stream(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))]
)
def test_copies_go_their_own_way(duplicate):
    stream, frames = Stream(GRU(7, 20)), torch.randn(2, 1, 7)
    stream(frames[0])
    twin = duplicate(stream)
    assert torch.equal(stream(frames[1]), twin(frames[1]))


def test_follows_the_thread_count_and_the_default_device():
    layer, frames = LSTM(256, 256, 2), torch.randn(3, 1, 256)
    stream, outputs, before = Stream(layer), [], torch.get_num_threads()
    try:
        for threads, frame in zip((2, 1, 2), frames, strict=True):
            torch.set_num_threads(threads)
            with torch.device("meta"):
                outputs.append(stream(frame))
    finally:
        torch.set_num_threads(before)
    assert_close(torch.stack(outputs), layer(frames)[0])


def test_other_threads_run_during_a_long_call_but_cannot_enter():
    stream, chunk = Stream(fused_rnn.LSTM(8, 512)), torch.randn(3000, 1, 8)
    refusals = []

    def call(frames):
        try:
            stream(frames)
        except RuntimeError as error:
            refusals.append(str(error))

    worker = threading.Thread(target=call, args=(chunk,))
    worker.start()
    while worker.is_alive() and not refusals:
        time.sleep(0.001)
        call(chunk[0])
    worker.join()
    assert "another thread" in refusals[0]
