"""Outputs, states and every gradient against the float64 reference and torch.nn."""

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits, distance
from problems import CELLS, DTYPES, FEATURES, Problem, Trial, dtype_name, each_cell_with

import fused_rnn

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
SINGLE_FEATURES = each_cell_with(["", *FEATURES])
# (T, B, I, H), on and around the edges of vectors, row tiles and chunks of time
SIZES = [(1, 1, 1, 1), (1, 1, 33, 64), (1, 9, 16, 17), (2, 7, 3, 15), (33, 1, 40, 48), (9, 13, 130, 65)]
SIZES += [(17, 70, 2, 3), (8, 24, 64, 128), (3, 2, 1100, 8), (5, 6, 9, 300)]


@every_dtype
@pytest.mark.parametrize("problem", SINGLE_FEATURES, ids=str)
def test_each_feature(problem, dtype, device):
    assert_accurate(problem.using(dtype=dtype), device)


@every_dtype
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("cell", CELLS)
def test_odd_sizes(cell, sizes, dtype, device):
    # With this seed, no sum cancels in the tensors of one element
    assert_accurate(Problem(cell, frozenset(), *sizes, dtype, seed=3), device)


@every_dtype
@pytest.mark.parametrize("problem", each_cell_with(["packed stacked bidirectional projection"]), ids=str)
def test_packed_stacks(problem, dtype, device):
    assert_accurate(problem.using(steps=21, batch=17, dtype=dtype), device)


@every_dtype
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_errors_do_not_pile_up_over_a_long_sequence(cell, dtype, device):
    assert_accurate(Problem(cell, steps=400, batch=3, inputs=16, hidden=32, dtype=dtype), device)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_a_large_layer(cell, device):
    assert_accurate(Problem(cell, steps=12, batch=40, inputs=300, hidden=520), device)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=dtype_name)
@pytest.mark.parametrize("features", ["", "packed bidirectional", "reset zoneout recompute"])
def test_relu_units_that_switch_in_16_bits(features, dtype, device):
    """Each unit jumps over the kink with its own input's sign. A Trial's own data keeps it on one side."""
    problem = Problem("rnn_relu", frozenset(features.split()), inputs=19, hidden=19, dtype=dtype)
    ours, exact = Trial(problem, device), Trial(problem, device, torch.float64)
    signs = torch.randn(ours.leaves["input"].shape).sign()
    for trial in (ours, exact):
        trial.leaves["input"].data.copy_(8 * signs)
        for name in trial.weight_names:
            weight = trial.leaves[name].data
            torch.nn.init.eye_(weight) if name.startswith("weight_ih") else weight.div_(4)
    results = ours.run()
    for name, value in exact.run("reference").items():
        assert distance(results[name], value) < torch.finfo(dtype).eps * value.norm(), name


@pytest.mark.parametrize("problem", [problem for problem in SINGLE_FEATURES if problem.torch_has_it], ids=str)
def test_torch_nn_agrees_in_float64(problem):
    trial = Trial(problem.using(dtype=torch.float64))
    theirs = trial.run("torch")
    torch.testing.assert_close(trial.run("ours"), theirs, rtol=1e-11, atol=1e-12)
    torch.testing.assert_close(trial.run("reference"), theirs, rtol=1e-11, atol=1e-12)


GRADCHECKED = ["", "packed stacked bidirectional", "projection peephole layer_norm recompute"]
GRADCHECKED += ["lengths reset return_states recurrent_dropout zoneout bidirectional", "zoneout eval"]


@pytest.mark.parametrize(
    "problem", each_cell_with(GRADCHECKED, steps=4, batch=2, inputs=2, hidden=4), ids=str
)
def test_gradcheck(problem, device):
    trial = Trial(problem.using(dtype=torch.float64), device)

    def results(*leaves):
        return tuple(trial.forward(leaves=dict(zip(trial.leaves, leaves, strict=True))).values())

    assert torch.autograd.gradcheck(results, tuple(trial.leaves.values()), atol=1e-7, rtol=1e-5)


@every_dtype
@pytest.mark.parametrize("problem", each_cell_with(["bidirectional", "zoneout layer_norm lengths"]), ids=str)
def test_the_same_call_gives_the_same_bits(problem, dtype, device):
    trial = Trial(problem.using(steps=20, batch=24, hidden=96, dtype=dtype), device)
    first = trial.run()
    for _ in range(4):
        assert_same_bits(trial.run(), first)


@pytest.mark.parametrize("gradient", [0.1, torch.inf])
@pytest.mark.parametrize("frozen", [None, "bias_ih_l0", "bias_hh_l0"])
def test_a_bias_gradient_keeps_its_accuracy_over_many_chunks(gradient, frozen):
    """With zero weights, each token adds the output's gradient to each bias's."""
    layer = fused_rnn.RNN(1, 3)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name != frozen).data.zero_()
    incoming = torch.full((20_000, 4, 3), 0.1)
    incoming[0] = gradient
    layer(torch.zeros(20_000, 4, 1))[0].backward(incoming)
    for name in {"bias_ih_l0", "bias_hh_l0"} - {frozen}:
        exact = incoming.double().sum((0, 1))
        torch.testing.assert_close(getattr(layer, name).grad.double(), exact, rtol=4e-7, atol=0)
