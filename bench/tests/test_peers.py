"""The options against the benchmark's peers: loops around torch.nn, and ONNX Runtime."""

import pytest
import torch
from torch import nn

import fused_rnn
from bench import loops

T, B, I, H = 13, 6, 5, 21  # noqa: E741
torch_cells = pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])


def pair(cell, device, layers=1, bidirectional=False, **options):
    """Our layer, torch.nn's on the same parameters, and an input, all in float64."""
    shared = {"num_layers": layers, "bidirectional": bidirectional, "device": device, "dtype": torch.float64}
    ours, theirs = getattr(fused_rnn, cell)(I, H, **shared, **options), getattr(nn, cell)(I, H, **shared)
    theirs.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    return ours, theirs, torch.randn(T, B, I, device=device, dtype=torch.float64, requires_grad=True)


def assert_same_function(result, expected, layer, input):
    incoming, leaves = torch.randn_like(expected), [input, *layer.parameters()]
    ours, theirs = ([value, *torch.autograd.grad(value, leaves, incoming)] for value in (result, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-11)


@torch_cells
def test_reset_is_the_loop_of_reinforcement_learners(cell, device):
    ours, theirs, x = pair(cell, device)
    reset = torch.rand(T, B, device=device) < 0.3
    assert_same_function(ours(x, reset=reset)[0], loops.with_resets(theirs, x, reset), ours, x)


@torch_cells
def test_reset_cuts_both_directions_of_a_stack_into_episodes(cell, device):
    ours, theirs, x = pair(cell, device, layers=2, bidirectional=True)
    reset = torch.zeros(T, B, dtype=torch.bool, device=device)
    reset[[4, 5, 12]] = True
    episodes = torch.cat([theirs(episode)[0] for episode in x.tensor_split([4, 5, 12])])
    assert_same_function(ours(x, reset=reset)[0], episodes, ours, x)


@torch_cells
def test_lengths_are_packing(cell, device):
    ours, theirs, x = pair(cell, device, layers=2, bidirectional=True)
    lengths = torch.tensor([3, 12, 1, 8, 9, 3])
    assert_same_function(ours(x, lengths=lengths)[0], loops.with_lengths(theirs, x, lengths), ours, x)


@torch_cells
@pytest.mark.parametrize("zoneout", [0.0, 0.3])
def test_states_and_expected_zoneout_are_a_loop_over_torch_cells(cell, zoneout, device):
    ours, theirs, x = pair(cell, device, zoneout=zoneout)
    states = loops.parts(ours.eval()(x, return_states=True)[2])
    expected = loops.cell_states(loops.cell_of(theirs).eval(), x, zoneout)
    assert_same_function(torch.stack(states)[:, :, 0], torch.stack(expected), ours, x)


@pytest.mark.parametrize("lengths", [None, [3, 13, 1, 8, 9, 3]])
@pytest.mark.parametrize(
    ("cell", "options"),
    [("LSTM", {}), ("LSTM", {"peephole": True}), ("GRU", {}), ("GRU", {"reset_after": False}), ("RNN", {})],
)
def test_onnx_runtime_agrees(cell, options, lengths, device):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from bench.onnx_graph import onnx_model, state_names
    from bench.runtimes import onnxruntime_session

    layer = getattr(fused_rnn, cell)(I, H, 2, bidirectional=True, **options)
    x, state = torch.randn(T, B, I), torch.randn(2 if cell == "LSTM" else 1, 4, B, H)
    by_layer = state.unflatten(1, (2, 2)).transpose(0, 1).flatten(0, 1)  # h0, c0, h1, c1
    feed = {"x": x, **dict(zip(state_names(layer), by_layer, strict=True))}
    if lengths:
        feed["lengths"] = torch.tensor(lengths, dtype=torch.int32)
    session = onnxruntime_session(onnx_model(layer, T, B, state=True, lengths=bool(lengths)), threads=1)
    y, *final = map(
        torch.from_numpy, session.run(None, {name: value.numpy() for name, value in feed.items()})
    )

    output, ours = layer.to(device)(x.to(device), loops.whole(list(state.to(device))), lengths=lengths)
    expected = [y, *(torch.cat(final[part :: len(state)]) for part in range(len(state)))]
    torch.testing.assert_close([output, *loops.parts(ours)], expected, rtol=0, atol=5e-6, check_device=False)
