"""The options against oracles independent of our reference, and the statistics of the random ones."""

import pytest
import torch
from accuracy import assert_same_bits
from problems import Problem, Trial, each_cell_with
from torch import nn
from torch.nn import functional as F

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


def test_layer_norm_is_torch_layer_norm(device):
    trial = Trial(Problem("lstm", dtype=torch.float64).adding("layer_norm"), device)
    given = {name.removesuffix("_l0"): value for name, value in trial.leaves.items()}

    def normed(x, side):
        product = F.linear(x, given[f"weight_{side}"])
        return F.layer_norm(product, product.shape[1:], given[f"ln_gain_{side}"], given[f"bias_{side}"])

    h, c = given["h0"][0], given["c0"][0]
    for frame in given["input"]:
        i, f, g, o = (normed(frame, "ih") + normed(h, "hh")).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * F.layer_norm(c, c.shape[1:], given["ln_gain_c"], given["ln_shift_c"]).tanh()
    results = trial.forward()
    torch.testing.assert_close((results["h_n"][0], results["c_n"][0]), (h, c), rtol=1e-10, atol=1e-11)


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


def assert_rate(events, rate):
    """Within five standard errors."""
    assert abs(events.double().mean() - rate) < 5 * (rate * (1 - rate) / events.numel()) ** 0.5


def assert_independent_draws(events, rate):
    """Neighbours along every axis coincide as often as chance has it."""
    assert_rate(events, rate)
    for axis, size in enumerate(events.shape):
        pairs = events.narrow(axis, 0, size // 2 * 2).unflatten(axis, (-1, 2))
        assert_rate(pairs.all(axis + 1), rate**2)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_zoneout_keeps_units_independently_at_its_rate(rate, device):
    layer = fused_rnn.LSTM(8, 40, 2, bidirectional=True, zoneout=rate, device=device, dtype=torch.float64)
    x = torch.randn(41, 16, 8, device=device, dtype=torch.float64)
    states = torch.stack([torch.stack(layer(x, return_states=True)[2]) for _ in range(2)])
    assert_independent_draws(states.diff(dim=2) == 0, rate)  # (call, h or c, T, layer and direction, B, H)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_recurrent_dropout_holds_one_scaled_mask_through_a_call(rate, device):
    layer = fused_rnn.RNN(
        1, 64, 2, "relu", bias=False, bidirectional=True, recurrent_dropout=rate, device=device
    )
    for name, weight in layer.named_parameters():
        (nn.init.eye_ if "_hh" in name else nn.init.zeros_)(weight)  # so that h' = mask * h
    x, h0 = torch.zeros(3, 100, 1, device=device), torch.ones(4, 100, 64, device=device)
    final = torch.stack([layer(x, h0)[1] for _ in range(2)])  # (call, layer and direction, B, H)
    assert_independent_draws(final == 0, rate)
    kept = final[final != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, (1 - rate) ** -3))
    assert_same_bits(layer.eval()(x, h0)[1], h0)


def test_recurrent_dropout_spares_the_state_that_a_gru_carries(device):
    layer = fused_rnn.GRU(I, H, recurrent_dropout=0.5, device=device)
    nn.init.zeros_(layer.weight_hh_l0)
    x = torch.randn(T, B, I, device=device)
    torch.testing.assert_close(layer(x)[0], layer.eval()(x)[0])


RECOMPUTED = ["", "packed bidirectional", "lengths reset zoneout recurrent_dropout projection layer_norm"]


@pytest.mark.parametrize("steps", [1, 8, 9, 43])  # checkpoints are 8 steps apart
@pytest.mark.parametrize("problem", each_cell_with(RECOMPUTED, dtype=torch.float64), ids=str)
def test_recompute_gives_the_same_results(problem, steps, device):
    problem = problem.using(steps=steps)
    recomputed = Trial(problem.adding("recompute"), device).run()
    torch.testing.assert_close(recomputed, Trial(problem, device).run(), rtol=1e-10, atol=1e-11)
