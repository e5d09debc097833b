"""torch.backends.mkldnn.rnn.fp32_precision: errors against those of TF32 and bfloat16 operands, emulated."""

import random
from functools import cache

import hostile
import pytest
import torch
from accuracy import assert_same_bits, exact_results
from by_row import summed_by_row
from hostile import RoundedProducts, relative_error
from namesakes import outcome
from problems import ALL_OPTIONS, CELLS, FEATURES, Problem, Trial, each_cell_with, possible

import fused_rnn
from fused_rnn import _native, reference

BITS = {"tf32": 11, "bf16": 8}
WITH_INT16 = [name for name in _native.instruction_sets() if name.startswith("avx") and "bf16" not in name]
needs_int16 = pytest.mark.skipif(not WITH_INT16, reason="needs AVX2")
PLANS = [
    {"row_teams": 1},
    {"unit_slices": 2, "chunk_steps": 8},
    {"direction_teams": 2, "row_teams": 2, "block_rows": 5, "chunk_steps": 16},
]


@pytest.fixture
def allow(set_precision):
    return lambda precision: set_precision(torch.backends.mkldnn.rnn, precision)


@cache
def emulated_errors(problem, precision):
    exact, trial = exact_results(problem, "cpu"), Trial(problem, dtype=torch.float64)
    with RoundedProducts(BITS[precision]):
        results = trial.run("reference")
    return {name: (results[name] - exact[name]).norm() for name in exact}


def assert_within_twice(problem, precision, **plan):
    exact, allowed = exact_results(problem, "cpu"), emulated_errors(problem, precision)
    with _native.force_plan(**plan):
        results = Trial(problem).run()
    for name, value in results.items():
        error = (value - exact[name]).norm()
        assert value.dtype == torch.float32
        assert error <= 2 * allowed[name] + 2e-6 * exact[name].norm(), f"{name} in {problem}, {plan}"


PROBLEMS = [
    problem
    for problem in each_cell_with(
        ["no_state strided", "packed bidirectional recompute transposed", ALL_OPTIONS],
        steps=9,
        batch=13,
        inputs=67,
        hidden=83,
    )
    if problem.cell != "rnn_relu"  # one slope that flips outweighs all rounding: its test has other data
]


@pytest.mark.parametrize("instruction_set", WITH_INT16)
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_tf32_with_every_option(plan, instruction_set, allow):
    allow("tf32")
    for problem in PROBLEMS:
        assert_within_twice(problem, "tf32", instruction_set=instruction_set, narrow=True, **plan)


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_bf16_with_every_option(plan, allow):
    allow("bf16")
    for problem in PROBLEMS:
        assert_within_twice(problem, "bf16", narrow=True, **plan)


@pytest.mark.parametrize("seed", range(12))
def test_tf32_on_random_problems(seed, allow):
    allow("tf32")
    draw = random.Random(seed)
    cell = draw.choice([cell for cell in CELLS if cell != "rnn_relu"])
    sizes = draw.randint(1, 9), draw.randint(2, 70), draw.choice([1, 33, 513, 1100]), draw.randint(20, 150)
    problem = Problem(cell, possible(cell, draw.sample(FEATURES, 3)), *sizes, seed=seed)
    assert_within_twice(problem, "tf32", narrow=True, **draw.choice(PLANS))


def run_on(function, layer, tensors, dtype):
    leaves = {name: value.to(dtype, copy=True).requires_grad_() for name, value in tensors.items()}
    gradient = leaves.pop("gradient").detach()
    weights = {name: leaves[name] for name, _ in layer.named_parameters()}
    options = {"nonlinearity": "relu"} if layer.mode == "RNN_RELU" else {}
    output = function(leaves["input"], weights, hostile.state_for(layer, leaves["h0"]), **options)[0]
    gradients = torch.autograd.grad(output, list(leaves.values()), gradient)
    return {"output": output.detach()} | dict(zip(leaves, gradients, strict=True))


def errors_on(layer, tensors):
    """Ours and TF32's, for the output and each gradient."""
    name = type(layer).__name__.lower()
    exact = run_on(getattr(reference, name), layer, tensors, torch.float64)
    with RoundedProducts(BITS["tf32"]):
        emulated = run_on(getattr(reference, name), layer, tensors, torch.float64)
    with _native.force_plan(narrow=True):
        ours = run_on(getattr(fused_rnn.functional, name), layer, tensors, torch.float32)
    return exact, {name: (ours[name] - exact[name], emulated[name] - exact[name]) for name in exact}


@needs_int16
@pytest.mark.parametrize("kind", hostile.KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_tf32_on_hostile_data(name, kind, allow):
    allow("tf32")
    layer = getattr(fused_rnn, name)(512, 128)
    exact, errors = errors_on(layer, hostile.tensors_for(layer, kind, steps=6, batch=8))
    for tensor, (ours, tf32) in errors.items():
        assert ours.norm() <= 2 * tf32.norm() + 2e-6 * exact[tensor].norm(), tensor
    # No row hides behind a larger one, and no feature.
    for tensor, axes in (("output", (0, 2)), ("weight_ih_l0", (0,)))[: 1 + (kind is hostile.raw_features)]:
        ours, tf32 = (error.norm(dim=axes) for error in errors[tensor])
        assert (ours <= 2 * tf32 + 2e-6 * exact[tensor].norm(dim=axes)).all(), tensor


@needs_int16
def test_tf32_keeps_each_step_of_a_vanishing_gradient(allow):
    allow("tf32")
    layer = fused_rnn.RNN(64, 64)
    tensors = hostile.tensors_for(layer, hostile.ordinary, steps=70, batch=4)
    tensors["gradient"][:-1] = 0
    exact, errors = errors_on(layer, tensors)
    ours, tf32 = (error.norm(dim=(1, 2)) for error in errors["input"])
    assert exact["input"][0].abs().max() < 1e-20
    assert (ours <= 2 * tf32).all()


@needs_int16
def test_tf32_with_a_relu_state_that_grows(allow):
    allow("tf32")
    layer = fused_rnn.RNN(64, 96, nonlinearity="relu")
    tensors = {
        name: value.abs() for name, value in hostile.tensors_for(layer, hostile.ordinary, 25, 4).items()
    }
    exact, errors = errors_on(layer, tensors)
    assert exact["output"].max() > 1e15
    for tensor, (ours, tf32) in errors.items():
        assert ours.norm() <= 2 * tf32.norm(), tensor


@pytest.mark.parametrize("precision", BITS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
def test_what_is_not_finite_stays_in_its_row(value, precision, allow):
    allow(precision)
    layer, clean = fused_rnn.LSTM(64, 64), torch.randn(8, 9, 64, requires_grad=True)
    spoiled, others = clean.detach().clone(), [0, 1, 3, 4, 5, 6, 7, 8]
    spoiled[3, 2, 5] = value

    def run(input):
        output = layer(input)[0]
        return output, *torch.autograd.grad(output.sum(), input)

    with _native.force_plan(narrow=True):
        got, wanted = run(spoiled.requires_grad_()), run(clean)
    assert_same_bits([part[:, others] for part in got], [part[:, others] for part in wanted])
    allow("ieee")
    torch.testing.assert_close(got[0], layer(spoiled)[0], rtol=0, atol=0.02, equal_nan=True)


@needs_int16
@pytest.mark.parametrize("precision", BITS)
def test_the_switch_rounds_only_where_it_gains_and_explain_says_so(precision, allow):
    large = fused_rnn.LSTM(256, 256), torch.randn(40, 16, 256)
    small = fused_rnn.GRU(5, 6), torch.randn(3, 2, 5)
    double = fused_rnn.LSTM(256, 256).double(), large[1].double()
    before = [outcome(*case) for case in (large, small, double)]
    assert "products: float32\n" in fused_rnn.explain(*large)
    allow(precision)
    operands = "bfloat16" if precision == "bf16" and "bf16" in _native.active_instruction_set() else "int16"
    assert f"products: {operands}" in fused_rnn.explain(*large)
    assert "products: float32, since narrower" in fused_rnn.explain(*small)
    assert (
        2e-5 < relative_error(large[0](large[1])[0], large[0].double()(double[1])[0]) < 2 ** -BITS[precision]
    )
    assert_same_bits([outcome(*small), outcome(*double)], before[1:])
    allow("ieee")
    assert_same_bits(outcome(large[0].float(), large[1]), before[0])


@needs_int16
def test_the_switch_reaches_compiled_code_and_the_backward_pass_follows_the_forward(allow):
    layer, input = fused_rnn.GRU(64, 64), torch.randn(8, 8, 64, requires_grad=True)
    plain = layer(input)[0]
    allow("tf32")
    with _native.force_plan(narrow=True), torch._dynamo.config.patch(allow_rnn=True):
        eager, compiled = layer(input)[0], torch.compile(layer, backend="aot_eager", fullgraph=True)(input)[0]
        wanted = torch.autograd.grad(compiled.sum(), input)
        allow("ieee")
        assert_same_bits((eager, torch.autograd.grad(eager.sum(), input)), (compiled, wanted))
    assert not torch.equal(eager, plain)


@pytest.mark.parametrize("precision", BITS)
def test_gradients_by_row(precision, allow):
    allow(precision)
    for problem in each_cell_with(["lengths projection"], steps=70, batch=3, inputs=67, hidden=83)[:3]:
        with summed_by_row():
            assert_within_twice(problem, precision, narrow=True, unit_slices=2)
