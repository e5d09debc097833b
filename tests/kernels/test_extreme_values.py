"""The activations over the whole float range, saturation, and NaN."""

import pytest
import torch
from accuracy import assert_same_bits
from problems import CELLS, DTYPES, Problem, Trial, dtype_name, each_cell_with

import fused_rnn
from fused_rnn import _native

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


@pytest.fixture(params=_native.instruction_sets() + ["cuda"] * torch.cuda.is_available())
def backend(request):
    """A device, with each of the CPU's instruction sets in turn: each has its own activations."""
    on_cpu = request.param != "cuda"
    with _native.force_plan(instruction_set=request.param if on_cpu else None):
        yield "cpu" if on_cpu else "cuda"


def finite_values(dtype):
    """Every 16-bit value; of the wider types, an even sample of the bit patterns and of [-20, 20]."""
    bits = torch.finfo(dtype).bits
    stride = max(2 ** (bits - 17) - 1, 1)
    patterns = torch.arange(min(2**16, 2 ** (bits - 1))) * stride
    values = patterns.to(getattr(torch, f"int{bits}")).view(dtype)
    values = torch.cat(
        [values[values.isfinite()], torch.linspace(0, 20, 50_000, dtype=torch.float64).to(dtype)]
    )
    return torch.cat([values, -values])


def through_tanh(x):
    weights = {"weight_ih_l0": x.new_ones(1, 1), "weight_hh_l0": x.new_zeros(1, 1)}
    return fused_rnn.functional.rnn(x.view(1, -1, 1), weights)[0].flatten()


def through_sigmoid(x):
    """c' = f*c + i*g, with c = 1 and g = 0."""
    weights = {"weight_ih_l0": x.new_tensor([[0], [1], [0], [0]]), "weight_hh_l0": x.new_zeros(4, 1)}
    ones = x.new_ones(1, len(x), 1)
    return fused_rnn.functional.lstm(x.view(1, -1, 1), weights, (ones, ones))[1][1].flatten()


@every_dtype
@pytest.mark.parametrize(("ours", "exact"), [(through_tanh, torch.tanh), (through_sigmoid, torch.sigmoid)])
def test_activations_keep_their_relative_accuracy(ours, exact, dtype, backend):
    x = finite_values(dtype).to(backend).requires_grad_()
    wide = x.detach().double().requires_grad_()
    y, expected = ours(x), exact(wide)
    limits = torch.finfo(dtype)
    error = limits.eps * (1 if limits.bits == 16 else 4)
    # Results near the smallest normal number may be flushed
    torch.testing.assert_close(y.double(), expected, rtol=error, atol=4 * limits.tiny)
    assert y.abs().max() <= 1
    slope, expected_slope = torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(expected.sum(), wide)[0]
    torch.testing.assert_close(slope.double(), expected_slope, rtol=0, atol=2 * error)


@pytest.mark.parametrize("problem", each_cell_with(["no_bias no_state"]), ids=str)
def test_tiny_inputs_keep_their_relative_accuracy(problem, device):
    trials = [Trial(problem, device, dtype) for dtype in (torch.float32, torch.float64)]
    for trial in trials:
        trial.leaves["input"].data.mul_(2**-20)
    ours, exact = trials[0].forward()["output"], trials[1].forward("reference")["output"]
    assert (ours - exact).norm() < 1e-6 * exact.norm()


SATURATING = [problem for problem in each_cell_with(["", "peephole"]) if problem.cell != "rnn_relu"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("cause", ["input", "bias_ih_l0", "bias_hh_l0"])
@pytest.mark.parametrize("problem", SATURATING, ids=str)
def test_saturation_gives_no_nan(problem, cause, dtype, backend):
    trial = Trial(problem.using(dtype=dtype, inputs=1), backend)
    values = trial.leaves[cause].data
    if problem.cell == "gru" and cause == "bias_hh_l0":
        values = values[problem.hidden :]  # r = 0 times an infinite e_n has no value
    values.copy_(values.sign() * (1e30 if cause == "input" else torch.inf))
    results = trial.run()
    assert all(value.isfinite().all() for value in results.values())
    tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-5
    expected = trial.forward("reference")["output"]
    torch.testing.assert_close(results["output"], expected, rtol=0, atol=tolerance)


@every_dtype
@pytest.mark.parametrize("problem", each_cell_with(["", "layer_norm projection peephole"]), ids=str)
def test_a_nan_stays_in_its_row_and_is_not_lost(problem, dtype, backend):
    trial = Trial(problem.using(dtype=dtype), backend)
    clean = trial.run()
    step, row, others = 4, 2, [0, 1, 3, 4]
    trial.leaves["input"].data[step, row, 0] = torch.nan
    results = trial.run()
    assert results["output"][step:, row].isnan().all()
    assert results["h_n"][:, row].isnan().all()
    assert_same_bits(results["output"][:step], clean["output"][:step])
    for name in ("output", "h_n", "d_input", "d_h0"):
        assert_same_bits(results[name][:, others], clean[name][:, others])


@every_dtype
@pytest.mark.parametrize(
    "problem",
    each_cell_with(["lengths bidirectional", "lengths layer_norm", "lengths mask stacked"]),
    ids=str,
)
def test_nan_in_the_padding_reaches_nothing(problem, dtype, device):
    trial = Trial(problem.using(dtype=dtype), device)
    clean = trial.run()
    padding = torch.arange(problem.steps)[:, None] >= trial.lengths
    if "mask" in problem:
        padding |= ~trial.keywords["mask"].cpu()
    assert padding.any()
    trial.leaves["input"].data[padding] = torch.nan
    assert_same_bits(trial.run(), clean)


@pytest.mark.parametrize("cell", CELLS)
def test_a_reset_clears_a_nan(cell, device):
    trial = Trial(Problem(cell).adding("reset"), device)
    trial.keywords["reset"][5] = True
    clean = trial.forward()["output"]
    trial.leaves["input"].data[4] = torch.nan
    assert_same_bits(trial.forward()["output"][5:], clean[5:])
