"""Rows that are not live, and states that lead nowhere, are computed too. They make no derivative NaN."""

import pytest
import torch
import torch.nn.functional as F
from own_cells import fused, loop

from fused_rnn import scan

pytestmark = pytest.mark.filterwarnings("ignore:fused_rnn runs this cell")


def unfused(cell, *arguments, **keywords):
    return scan(lambda x, state: cell(x[:, None].cumsum(1)[:, 0], state), *arguments, **keywords)


def live_steps_only(cell, input, state, mask, reverse=False, reset=None):
    """Each row alone, with its other steps taken out."""
    output, last = torch.zeros(*mask.shape, state[0].shape[1], dtype=input.dtype), []
    for row, live in enumerate(mask.T):
        own, cuts = (
            tuple(part[row, None] for part in state),
            None if reset is None else reset[live, row, None],
        )
        if live.any():
            found, own = loop(cell, input[live, row, None], own, reverse, reset=cuts)
            output[live, row] = found[:, 0]
        last.append(own)
    return output, tuple(map(torch.cat, zip(*last, strict=True)))


def derivatives(loss, leaves):
    first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    penalty = sum(gradient.square().sum() for gradient in first)
    return loss, first, torch.autograd.grad(penalty, leaves, materialize_grads=True)


def random_leaves(*shapes):
    return [(0.5 + torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


HOSTILE_TO_PADDING = {
    "0 / 0": lambda x, h, w: (x / x.abs()) @ w + h * w[0],
    "log": lambda x, h, w: (x * w[0]).log() + h @ w,
    "only the slope": lambda x, h, w: (x @ w).sqrt() + h,
    "the state": lambda x, h, w: x @ w + (h * w[0]).square().rsqrt(),
    "ones too": lambda x, h, w: F.linear(x / x.std(1, keepdim=True), w) * h,
}
MASK = torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 1, 0], [1, 1, 0, 0, 0]]).bool().T


@pytest.mark.parametrize("name", HOSTILE_TO_PADDING)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("run", [fused, unfused])
def test_rows_that_are_not_live(name, reverse, run):
    leaves = input, h, w = random_leaves((5, 4, 3), (4, 3), (3, 3))
    input.data[~MASK], h.data[1] = torch.nan, 0

    def cell(x, state):
        return (HOSTILE_TO_PADDING[name](x, state[0], w).sin(),)

    def results(run):
        output, (last,) = run(cell, input, (h,), mask=MASK, reverse=reverse)
        return derivatives(output.sum() + last.square().sum(), leaves)

    torch.testing.assert_close(results(run), results(live_steps_only))


def test_a_row_waits_with_the_state_that_its_reset_will_give_it():
    input, h, w = random_leaves((5, 4, 3), (4, 3), (3, 3))
    h.data[0], reset = torch.nan, MASK & (MASK.cumsum(0) == 1)

    def results(run):
        output, _ = run(lambda x, s: ((x + s[0] @ w).tanh(),), input, (h,), mask=MASK, reset=reset)
        return derivatives(output.sum(), [input, w])

    torch.testing.assert_close(results(unfused), results(live_steps_only))


@pytest.mark.parametrize("run", [fused, unfused])
def test_a_batch_of_nothing_but_padding(run):
    h, w = random_leaves((2, 3), (3, 3))
    output, last = run(lambda x, h: (x / x) @ w + h, torch.zeros(4, 2, 3).double(), h, lengths=[0, 0])
    (output.sum() + last.sum()).backward()
    assert not output.any() and last.equal(h) and h.grad.eq(1).all()
    assert w.grad is None or not w.grad.any()


def test_a_cell_that_edits_its_state_leaves_other_rows_alone():
    input, h = torch.randn(5, 4, 3), torch.randn(4, 3)
    expected = loop(lambda x, h: 2 * h + x, input, h, mask=MASK)
    torch.testing.assert_close(scan(lambda x, h: h.mul_(2).add_(x), input, h, mask=MASK), expected)


SINGULAR = {
    "sqrt": lambda x, h, w: (x * h.exp()).sqrt(),
    "log": lambda x, h, w: (x * w[0]).log() * h,
    "an infinite factor of a product": lambda x, h, w: (h / x) @ w,
    "pow": lambda x, h, w: (x * w[0]) ** 0.3,
}


@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.parametrize("delay", [1, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_a_last_state_without_a_gradient(name, delay, masked, device):
    """The singular value reaches the output `delay` steps later. The input is 0 where fewer are left."""
    mask = MASK if masked else torch.ones_like(MASK)
    input, w, *state = leaves = random_leaves((5, 4, 3), (3, 3), *[(4, 3)] * (1 + delay))
    input.data[mask.flip(0).cumsum(0).flip(0) <= delay] = 0

    def results(run, device):
        matrix, marks = w.to(device), {"mask": mask.to(device)} if masked or run is not fused else {}

        def cell(x, s):
            return (x + s[0] @ matrix + s[1]).sin(), *s[2:], SINGULAR[name](x, s[0], matrix)

        output, _ = run(cell, input.to(device), tuple(part.to(device) for part in state), **marks)
        return derivatives(output.square().sum().cpu(), leaves)

    torch.testing.assert_close(results(fused, device), results(live_steps_only, "cpu"))


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_states_that_take_turns_without_a_gradient(steps):
    """Only one final state has one. Every other step of either state leads to it."""
    input, a, b = leaves = random_leaves((steps, 2, 3), (2, 3), (2, 3))
    input.data[list(range(steps))[::-2]] = 0

    def results(run):
        _, (last, _) = run(lambda x, s: (s[1].sin(), (x * s[0]).sqrt()), input, (a, b))
        return torch.autograd.grad(last.sum(), leaves, materialize_grads=True)

    torch.testing.assert_close(results(fused), results(loop))


def test_an_output_that_depends_on_nothing_that_wants_a_gradient():
    input, (h, w) = torch.randn(3, 2, 4).double(), random_leaves((2, 4), (4,))
    output, _ = fused(lambda x, s: (x.sin(), s[1] * w), input, (h, h))
    assert not any(g.any() for g in torch.autograd.grad(output.sum(), [h, w], materialize_grads=True))


def test_a_gradient_that_does_meet_an_infinite_slope_is_torch_s():
    (input,), zeros = random_leaves((3, 2, 3)), torch.zeros(2, 3).double()
    input.data[1:, 0] = 0

    def gradient(run):
        output, _ = run(lambda x, s: (s[1] * torch.tensor([0, 1, -1]), x.sqrt()), input, (zeros, zeros))
        return torch.autograd.grad(output.sum(), input)[0]

    assert gradient(loop).isnan().any() and gradient(loop).isinf().any()
    torch.testing.assert_close(gradient(fused), gradient(loop), equal_nan=True)


@pytest.mark.parametrize("masked", [False, True])
def test_a_first_state_without_a_tangent(masked):
    input, zeros = random_leaves((5, 4, 3))[0].detach(), torch.zeros(4, 3).double()
    mask = MASK if masked else torch.ones_like(MASK)

    def tangents(run, **marks):
        def function(input):
            return run(lambda x, s: (x + s[1].sqrt(), s[0].sqrt()), input, (zeros, zeros), **marks)

        return torch.func.jvp(function, (input,), (input.cos(),))

    found = tangents(fused, mask=mask) if masked else tangents(fused)
    torch.testing.assert_close(found, tangents(live_steps_only, mask=mask))
