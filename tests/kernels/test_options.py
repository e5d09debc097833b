"""Layer norm, recomputation and the random options. bench/tests/test_peers.py has the other oracles."""

import pytest
import torch
from accuracy import assert_same_bits
from problems import Problem, Trial, each_cell_with
from torch import nn
from torch.nn import functional as F

import fused_rnn

T, B, I, H = 13, 6, 5, 21  # noqa: E741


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
