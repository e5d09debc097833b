"""Each function that scan knows has torch's values and gradients, at its corners too."""

import pytest
import torch
import torch.nn.functional as F
from own_cells import assert_scans_as_the_loop, fused, loop, with_gradients
from torch import nn

from fused_rnn import _native

UNARY = """
x.neg(); abs(x); x.sign(); x.square(); x.sqrt(); x.rsqrt(); x.reciprocal(); x.exp(); x.exp2(); x.expm1()
x.log(); x.log2(); x.log10(); x.log1p(); x.sin(); x.cos(); x.erf(); x.round(); x.floor(); x.ceil(); +x
x.clone(); x**0; x**1; x**2; x**3; x**-1; x**-2; x**0.5; x**-0.5; x**1.7; 2**x; 0.5**x; 1 - x; 3 / x; x / 3
x.data * x; x.clamp(-1, 1); x.clamp(min=0); x.clamp(max=3); x.clip(1, -1); x.clamp_min(0); x.clamp_max(0.5)
x.sigmoid(); torch.special.expit(x); x.tanh(); x.relu(); F.relu(x * 1, True); F.relu6(x)
F.leaky_relu(x, 0.2); F.elu(x); F.elu(x, 0.5); F.celu(x, 2.0); F.selu(x); F.gelu(x)
F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.softplus(x); F.softplus(x, 2, 1); F.softsign(x)
F.logsigmoid(x); F.tanhshrink(x); F.hardtanh(x); F.sigmoid(x); nn.Hardtanh(-3, 0.5)(x); F.hardsigmoid(x)
F.hardswish(x); F.threshold(x, 1, -2); F.dropout(x, 0.5, False); F.tanh(x); torch.where(x > 0, x, 0.1 * x)
x.where(x <= 1, 2.0); x.masked_fill(x == 1, 7); (x >= 0).type_as(x) * x
((x > 0) & ~(x > 1) | (x < -2) ^ (x != 3)).float() * x; x.bool() * x
x.atan(); torch.arctan(x); x.sigmoid().tan(); F.softshrink(x); F.alpha_dropout(x)
(1 - (x > 0).long()) * x; (x > 0) * 2 * x; torch.where(x > 0, 1, -1) * x
"""
BINARY = """
x + y; x.add(y, alpha=2); x - y; torch.sub(x, y, alpha=3); x * y; x / y; x**y; torch.minimum(x, y)
torch.maximum(x, y); torch.max(x, y); x.min(y); torch.lerp(x, y, 0.3); x.lerp(y, 0.8)
torch.lerp(x, x * 2, y); x.addcmul(x, y, value=2); x.addcdiv(x, y); x.clamp(min=y); x.clamp(max=y)
torch.where(x < y, x, y); (x * 1).mul_(y)
"""
ROWS = """
x.sum(1, keepdim=True) * x; x.mean(-1).unsqueeze(1) + x; x.var(1, keepdim=True) * x; x.softmax(1)
x / x.std(-1, unbiased=False, keepdim=True); x * x.norm(dim=1, keepdim=True)
x * torch.linalg.norm(x, dim=1)[:, None]; F.normalize(x); F.normalize(x, p=1); F.layer_norm(x, (6,))
F.rms_norm(x, (6,), w[0], 1e-3); F.softmax(x, dim=-1); F.group_norm(x, 2, w[0], w[1])
F.layer_norm(x.view(4, 2, 3), [3], w[0, :3]).flatten(1); F.prelu(x, w[0]); F.glu(x).repeat(1, 2); x.flip(1)
x.roll(2, 1); x[:, ::2].repeat_interleave(2, 1); x[:, [1, 0, 5, 5, 2, 3]]
torch.stack(x.chunk(2, 1), 2).reshape(4, 6); (x.view(4, 2, 3) * w[:2, :1]).view_as(x)
torch.einsum("bi,oi->bo", x, w); (x.view(4, 2, 3) @ w[:3, :3]).flatten(1)
torch.einsum("bhi,hio->bho", x.view(4, 2, 3), w.view(4, 3, 3)[:2]).flatten(1)
torch.cat([x[:, 2:], x.new_ones(4, 1), w[:4, :1]], 1); x @ w[:1].expand(6, 6); x * w[:4]; x * w[:4, :1]
x @ w.T.flip(0); F.linear(x, w, w[0, :1]); torch.addmm(x, x, w); x * w[0, 0]; x * (w[0] > 0)
w[0].expand_as(x); w[:4].type_as(x) + x
"""
CORNERS = [0.0, 1e-20, 1e-4, 0.3, 0.5, 1, 1.5, 2.5, 3, 6, 15, 25, 80, 1e3, 3e4, 1e9]
POINTS = torch.tensor([*CORNERS, *(-point for point in CORNERS[1:])], dtype=torch.float64)


def each(expressions):
    return pytest.mark.parametrize(
        "expression", [part.strip() for part in expressions.strip().replace("\n", ";").split(";")]
    )


def function_of(expression, **names):
    return eval(f"lambda x, y: {expression}", {"torch": torch, "F": F, "nn": nn, **names})


def assert_matches(cell, input, state):
    """Within a few roundings of float64's result. Near a zero of the function, those of its terms count."""
    results = with_gradients(fused, cell, input.requires_grad_(), state.requires_grad_())
    wide = [tensor.detach().double().requires_grad_() for tensor in (input, state)]
    eps = torch.finfo(input.dtype).eps * (4 if input.dtype == torch.float64 else 1)  # there torch errs too
    for found, expected in zip(results, with_gradients(loop, cell, *wide), strict=True):
        expected = [part.to(input.dtype) for part in expected]
        torch.testing.assert_close(list(found), expected, rtol=16 * eps, atol=8 * eps, equal_nan=True)


@each(UNARY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_of_one_tensor(expression, dtype, device):
    function, input = function_of(expression), POINTS.to(device, dtype).view(1, 1, -1).clone()
    if dtype == torch.float32:  # where a slope overflows on the way
        input[input.abs() < 1e-10] *= 1e14
    assert_matches(lambda x, h: function(x, h) + h, input, torch.zeros_like(input[0]))


@each(BINARY)
def test_of_two(expression, device):
    x, y = torch.meshgrid(
        *[torch.tensor([-2, -1, -0.5, 0, 0.5, 1, 3], dtype=torch.float64)] * 2, indexing="ij"
    )
    assert_matches(function_of(expression), x[None].to(device).clone(), y.to(device).clone())


@each(ROWS)
def test_of_whole_rows(expression, device):
    input, state, w = (
        torch.randn(shape, dtype=torch.float64, device=device) for shape in ((3, 4, 6), (4, 6), (6, 6))
    )
    function = function_of(expression, w=w.requires_grad_())
    cell = lambda x, h: function(x + h, None) + 0.1 * x  # noqa: E731
    assert_scans_as_the_loop(cell, input.requires_grad_(), state.requires_grad_(), w, order=2)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "sin", "cos", "erf", "atan", "sqrt", "round"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_relative_accuracy_over_the_whole_range(name, dtype, instruction_set):
    sizes = torch.cat(
        [torch.logspace(-30, 30, 2001), torch.linspace(0, 85, 4001), torch.linspace(85, 2e4, 999)]
    )
    input = (
        torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(dtype).view(1, 1, -1)
    )
    with _native.force_plan(instruction_set):
        output, _ = fused(lambda x, _: getattr(x, name)(), input, input[0])
    info, exact = torch.finfo(dtype), getattr(input.double(), name)().to(dtype)
    torch.testing.assert_close(output, exact, rtol=4 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize(
    "expression", ["x.relu()", "x.clamp(-1, 1)", "x.max(y)", "y.min(x)", "F.hardtanh(x)"]
)
def test_a_nan_is_kept(expression):
    assert fused(function_of(expression), torch.full((1, 1, 1), torch.nan), torch.zeros(1, 1))[0].isnan()
