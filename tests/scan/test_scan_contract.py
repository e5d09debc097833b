"""Whatever a cell does, scan gives the loop's result: never stale, and with one warning if it cannot fuse."""

import functools
import itertools
import random
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_cells import assert_scans_as_the_loop, fused, loop, problem, with_gradients
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from fused_rnn import LSTM, explain, scan

calls = 0


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x if x.shape[1] == 4 else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Quirky(nn.Module):
    """`quirk(self, h)` is applied to each new state."""

    def __init__(self, quirk):
        super().__init__()
        self.linear, self.norm, self.quirk = nn.Linear(4, 4), nn.BatchNorm1d(4), quirk
        self.spectral = parametrizations.spectral_norm(nn.Linear(4, 4))
        self.register_buffer("total", torch.zeros(()))
        self.count, self.log, self.counter, self.array = 0, [], itertools.count(), np.zeros(1)
        self.long, self.tally, self.cycle = [0] * 2000, Tally(), itertools.cycle([1, 1, 2])
        self.total += 9
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, x, h):
        return self.quirk(self, torch.tanh(self.linear(h) + x))


def counts(self, h):
    self.count += 1
    return h if self.count < 4 else 2 * h


def counts_globally(self, h):
    global calls
    calls += 1
    return h if calls < 4 else 2 * h


def counts_in_numpy(self, h):
    self.array += 1
    return h * float(self.array[0])


def without_grad(self, h):
    with torch.no_grad():
        scale = h.cos()
    return h * scale


def edits_a_view(self, h):
    h = h * 1
    h[:, :2].mul_(2)
    return h


def assigns(self, h):
    h = h * 1
    h[:, 0] = 0
    return h


def counts_in_a_long_list(self, h):
    self.long[0] += 1
    return h / self.long[0]


def counts_through_numpy(self, h):
    self.total.numpy()[...] += 1
    return h + self.total


def halves(self, h):
    self.total.__ifloordiv__(-2)
    return h + self.total


def counts_in_a_view(self, h):
    total = torch.zeros(4, 4)
    view = total[:]
    total += h
    return view


def counts_by_reflection(self, h):
    log = getattr(self, "LOG".lower())
    return log.append(1) or h / len(log)


class Tally:
    def __init__(self):
        self.seen = []

    def __rmul__(self, h):
        self.seen.append(1)
        return h / len(self.seen)


@torch.library.custom_op("scan_tests::relu", mutates_args=())
def not_relu(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


is_positive = torch.jit.CompilationUnit("def f(x):\n  return bool(x.sum() > 0)\n").f
scripted = torch.jit.CompilationUnit("def wave(x):\n  return x.sin()\n").wave
# Each with the words that its warning must have. The batch is as large as the state, to hide mixed rows.
QUIRKS = [
    (lambda _, h: h.cumsum(1), "cumsum"),
    (lambda _, h: h - h.mean(0), "mixes the rows"),
    (lambda _, h: h - h.mean(), "mean"),
    (lambda _, h: h - h.mean(1), "mixes the rows"),
    (lambda _, h: h.softmax(0), "mixes the rows"),
    (lambda _, h: h.roll(1, 0), "mixes the rows"),
    (lambda _, h: h.t(), "transposed"),
    (lambda _, h: h.transpose(0, 1), "mixes the rows"),
    (lambda _, h: h[[1, 0, 2, 3]], "mixes the rows"),
    (lambda _, h: h @ h, "fixed matrix"),
    (lambda self, h: self.linear.weight @ h, "mixes the rows"),
    (lambda _, h: h[:, torch.tensor([1, 0, 3, 2])], "indexes by a tensor"),
    (lambda self, h: self.norm(h), "in place"),
    (lambda self, h: F.batch_norm(h, None, None, training=True), "batch_norm"),
    (lambda _, h: F.dropout(h, 0.5), "random numbers at each step, with dropout"),
    (lambda _, h: h + torch.randn_like(h), "with randn_like"),
    (lambda _, h: h + torch.randn(4), "random numbers at each step, with randn"),
    (lambda self, h: h + torch.randn(4, generator=self.generator), "random numbers"),
    (lambda _, h: h if random.random() < 0.5 else -h, "side effect"),
    (lambda _, h: h * np.random.rand(), "side effect"),
    (lambda self, h: h * self.numpy.random(), "side effect"),
    (lambda _, h: h if (h[:, 0] > 0)[0] else -h, "getitem"),
    (lambda _, h: h * h.tolist()[0][0], "tolist"),
    (lambda _, h: h + torch.from_numpy(h.detach().numpy()), "numpy|NumPy"),
    (lambda _, h: (10 * h).long() / 10 + h, "int64"),
    (lambda _, h: h + ((h > 0) * 2**25 + 1 - 2**25 * (h > 0)), "int64"),
    (lambda _, h: h + ((h > 0).byte() - 1) / 255, "byte|uint8"),
    (lambda _, h: h.half().float(), "rounds to torch.float16"),
    (lambda _, h: Doubled.apply(h), "autograd.Function"),
    (lambda _, h: Doubled.apply(h[:, :2]).repeat(1, 2), "autograd.Function"),
    (lambda _, h: scripted(h), "TorchScript"),
    (lambda _, h: (h.register_hook(torch.neg), h)[1], "register_hook"),
    (lambda self, h: h * self.total.add_(1).item(), "add_"),
    (lambda self, h: self.spectral(h), "in place"),
    (lambda self, h: self.log.append(h) or h, "side effect"),
    (lambda self, h: h * (1 + next(self.counter) // 4), "side effect"),
    (counts, "side effect"),
    (counts_globally, "side effect"),
    (counts_in_numpy, "side effect"),
    (without_grad, "grad mode"),
    (edits_a_view, "mul_"),
    (assigns, "setitem"),
    (counts_in_a_long_list, "side effect"),
    (counts_through_numpy, "numpy"),
    (halves, "in place"),
    (counts_in_a_view, "add_"),
    (counts_by_reflection, "side effect"),
    (lambda self, h: h * self.tally, "side effect"),
    (lambda self, h: h * next(self.cycle), "cycle"),
    (lambda _, h: h * np.random.rand(312)[0], "side effect"),  # the generator's position comes round again
    (lambda _, h: h if is_positive(h) else -h, "TorchScript"),
    (lambda _, h: h + torch.ops.scan_tests.relu(h.detach()), "scan_tests.relu"),
    (lambda _, h: h * h.max(1, keepdim=True)[0], "max"),
    (lambda _, h: h + h.T, "mixes the rows"),
    (lambda _, h: h.T.softmax(1).T, "first axis"),
    (lambda self, h: torch.einsum("bi,bo->io", h, self.linear.weight), "mixes the rows"),
    (lambda self, h: torch.einsum("bi,bio->bo", h, self.linear.weight.expand(4, 4, 4)), "matrix for each"),
]


@pytest.mark.parametrize("quirk, cause", QUIRKS)
def test_what_cannot_be_fused_runs_as_the_loop(quirk, cause):
    def run(function):
        global calls
        calls = 0
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        cell, input = Quirky(quirk), torch.randn(6, 4, 4, requires_grad=True)
        results = with_gradients(function, cell, input, torch.randn(4, 4))
        return results, cell.state_dict(), cell.count, len(cell.log), torch.rand(1)

    with pytest.warns(UserWarning, match=cause) as caught:
        actual = run(scan)
    assert [warning.filename for warning in caught] == [
        __file__.replace("scan/test_scan_contract", "support/own_cells")
    ]
    torch.testing.assert_close(actual, run(loop))


def test_a_hook_that_records_sees_every_step():
    (cell, input, state), seen = problem("LSTM"), []
    fused(cell, input, state)
    cell.hh.register_forward_hook(lambda _, given, result: seen.append(result))
    with pytest.warns(UserWarning, match="side effect"):
        scan(cell, input, state)
    assert len(seen) == len(input)


def test_a_global_hook_sees_every_step():
    seen = []
    hook = nn.modules.module.register_module_forward_hook(lambda *given: seen.append(1))
    with hook, pytest.warns(UserWarning, match="side effect"):
        scan(nn.RNNCell(2, 2), torch.randn(5, 1, 2), torch.zeros(1, 2))
    assert len(seen) == 5


def test_a_method_of_a_large_model():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleList(nn.Identity() for _ in range(900))
            self.head = nn.ModuleList([nn.Sequential(nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Tanh()))])
            self.scales = [torch.rand(4) for _ in range(1500)]

        def step(self, x, h):
            return self.head[0](x + h * self.scales[-1])

    model, given = Model(), (torch.randn(5, 3, 4, requires_grad=True), torch.randn(3, 4))
    assert_scans_as_the_loop(model.step, *given, list(model.parameters()))
    model.head[0][0][1].register_forward_hook(lambda module, *_: setattr(module, "last", object()))
    assert "side effect" in explain(model.step, *given)


def test_a_compiled_cell():
    cell, input, state = problem("GRU", 2)
    with pytest.warns(UserWarning, match="is compiled"):
        actual = scan(torch.compile(cell, backend="eager", fullgraph=True), input, state)
    torch.testing.assert_close(actual, loop(cell, input, state))


def test_a_hit_in_a_cache_is_no_side_effect():
    scale = functools.lru_cache(lambda size: torch.rand(size))
    scale(4), scale(1)
    assert "Fused" in explain(lambda x, h: x + h * scale(4), torch.randn(5, 3, 4), torch.randn(3, 4))


@pytest.mark.parametrize("option", ["activation", "gate_activation"])
@pytest.mark.filterwarnings("error:fused_rnn runs this cell")
def test_a_layer_s_activation_may_work_in_place(option):
    def run(inplace):
        torch.manual_seed(0)
        layer, input = LSTM(3, 4, **{option: nn.ELU(inplace=inplace)}), torch.randn(5, 2, 3)
        return with_gradients(lambda layer, x, _: layer(x), layer, input, ())

    torch.testing.assert_close(run(True), run(False))


def test_a_list_stays_a_list():
    input, state = torch.randn(5, 3, 4, requires_grad=True), [torch.randn(3, 4), torch.randn(3, 4)]
    assert_scans_as_the_loop(lambda x, s: [x * s[1]] + s[:1], input, state)  # noqa: RUF005


def test_dtypes_that_change_from_step_to_step():
    given = (lambda x, s: (s[1] * 2, s[0] + x)), torch.randn(3, 2, 4).double(), (torch.ones(2, 4),) * 2
    with pytest.warns(UserWarning, match="dtypes"):
        torch.testing.assert_close(scan(*given), loop(*given))


def test_a_full_graph_holds_the_loop():
    compiled = torch.compile(lambda *given: scan(*given), backend="aot_eager", fullgraph=True)
    assert_scans_as_the_loop(*problem("LSTM", 3), run=compiled)


def test_never_stale():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.leak, self.act = nn.Linear(4, 4), 0.5, torch.tanh
            self.mask = torch.ones(3, 4)

        def forward(self, x, h):
            return self.leak * h + self.act(self.linear(h * self.mask) + x) * (1 if self.training else scale)

    cell, scale, input, state = Cell(), 2, torch.randn(5, 3, 4), torch.randn(3, 4)
    changes = [
        lambda: None,
        lambda: cell.linear.weight.data.mul_(2),
        lambda: setattr(cell, "leak", 0.25),
        lambda: setattr(cell, "leak", nn.Parameter(torch.rand(4))),
        lambda: setattr(cell, "act", nn.PReLU()),
        lambda: setattr(cell, "mask", torch.rand(3, 4) < 0.5),
        lambda: parametrizations.weight_norm(cell.linear),
        lambda: cell.linear.register_forward_hook(lambda *given: given[2].sin()),
        cell.eval,
    ]
    for change in changes:
        change()
        assert_scans_as_the_loop(cell, input, state)
    scale = 3
    assert_scans_as_the_loop(cell, input, state)


def test_captured_tensors_get_their_gradients_even_if_they_are_the_state():
    input, state, context = (torch.randn(shape, requires_grad=True) for shape in ((5, 3, 4), (3, 4), (3, 4)))
    derived = context.tanh()

    def cell(x, pair):
        return torch.sin(x + pair[1] * derived + state + input[0]), pair[0]

    def run(function):
        output, _ = function(cell, input, (state, state))
        return torch.autograd.grad(output.sum(), [input, state, context], retain_graph=True)

    torch.testing.assert_close(run(fused), run(loop))


def test_named_tuples_and_more_axes():
    Pair = namedtuple("Pair", "fast slow")
    input, state = (
        torch.randn(5, 3, 2, 4, requires_grad=True),
        Pair(torch.randn(3, 2, 4), torch.randn(3, 2, 1)),
    )

    def cell(x, s):
        return Pair(torch.tanh(x + s.fast * s.slow), s.fast.mean(-1, keepdim=True))

    assert_scans_as_the_loop(cell, input, state)
    assert type(fused(cell, input, state)[1]) is Pair


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"input": torch.zeros(7, 4)}, ValueError, r"shape \(T, B, I\), got \(7, 4\)"),
        ({"input": torch.zeros(0, 3, 4)}, ValueError, "at least one step"),
        ({"input": torch.zeros(7, 3, 5)}, RuntimeError, r"an input of shape \(3, 5\)"),
        ({"state": torch.zeros(2, 6)}, ValueError, r"shape \(3, H\), got \(2, 6\)"),
        ({"state": torch.zeros(3, 5)}, ValueError, r"a state of \(3, 5\)"),
        ({"state": torch.zeros(3, 1)}, ValueError, r"took \(3, 1\) as a Tensor, and returned \(3, 6\)"),
        ({"state": None}, TypeError, "state must be a tensor or a tuple"),
        ({"cell": lambda x, h: (h, h)}, ValueError, "as a tuple"),
        ({"cell": lambda x, h: None}, TypeError, "the cell's result"),
        ({"lengths": [1, 2]}, ValueError, "lengths must have shape"),
        ({"lengths": [1, 2, 8]}, ValueError, "lengths must lie between"),
        (
            {"mask": torch.ones(3, 7)},
            ValueError,
            r"mask must have the input's shape less its last axis, \(7, 3\)",
        ),
        ({"reset": torch.full((7, 3), 2)}, ValueError, "reset must be bool"),
    ],
)
def test_errors(change, error, message):
    cell, input, state = problem("MinGRU" if "Tensor, and" in message else "GRU", dtype=torch.float32)
    with pytest.raises(error, match=message):
        scan(**{"cell": cell, "input": input, "state": state} | change)


def test_an_empty_batch():
    output, h = fused(*problem("GRU", batch=0))
    assert (output.shape, h.shape) == ((7, 0, 6), (0, 6))


@pytest.mark.parametrize("victim", range(3))
def test_freed_memory_is_refused(victim):
    cell, input, state = problem("GRU")
    output, _ = fused(cell, input, state)
    [input, cell.u, cell.w][victim].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        output.sum().backward()


def test_the_output_may_be_edited_but_not_the_saved_input():
    cell, input, state = problem("GRU")
    edited = with_gradients(lambda *given: fused(*given)[0].mul_(2), cell, input, state)
    torch.testing.assert_close(edited, with_gradients(lambda *given: 2 * loop(*given)[0], cell, input, state))
    output, _ = fused(cell, features := input * 1, state)
    features.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_compiled_and_checkpointed_calls_are_fused():
    cell, input, state = problem("LSTM")
    compiled = torch.compile(lambda *given: scan(*given), backend="aot_eager")
    for run in (compiled, lambda *given: checkpoint(fused, *given, use_reentrant=False)):
        with torch.profiler.profile() as profile:
            assert_scans_as_the_loop(cell, input, state, run=run)
        assert "fused_rnn::run_program" in {event.name for event in profile.events()}


def test_transforms_and_exports_get_the_loop():
    cell, input, state = problem("GRU", 3)

    class Model(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.cell, self.run = cell, run

        def forward(self, input):
            return self.run(self.cell, input, state.detach())[0]

    tools = [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda model: lambda x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model: lambda x: torch.vmap(model)(torch.stack([x, -x])),
        lambda model: torch.export.export(model, (input.flip(0).detach(),)).module(),
    ]
    for tool in tools:
        torch.testing.assert_close(tool(Model(fused))(input), tool(Model(loop))(input))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_recorded_loop_serves_other_masks_and_batches():
    cell, input, _ = problem("GRU", 3, 7)

    class Model(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.cell, self.run = cell, run

        def forward(self, input, mask):
            return self.run(self.cell, input, input.new_zeros(input.shape[1], 6), mask=mask, reverse=True)

    input, mask, batch = input.detach(), torch.rand(3, 7) < 0.5, {1: torch.export.Dim.DYNAMIC}
    example = input[:, :2].clone(), torch.zeros(3, 2, dtype=torch.bool)
    recorded = [
        torch.export.export(Model(fused), example, dynamic_shapes=[batch, batch]).module(),
        torch.jit.trace(Model(fused), example),
        torch.compile(Model(scan), backend="aot_eager", fullgraph=True),
    ]
    for model in recorded:
        torch.testing.assert_close(model(input, mask), Model(loop)(input, mask))


def test_threads():
    problems = [problem(name) for name in ("LSTM", "GRU", "Deep", "SRU")] * 3
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda given: with_gradients(scan, *given), problems))
    torch.testing.assert_close(results, [with_gradients(loop, *given) for given in problems])


def test_explain():
    text = explain(*problem("TextbookGRU"))
    assert "Fused" in text and "at once: 3 products" in text and "each step: 3 products" in text
    assert "cumsum" in explain(lambda x, h: h.cumsum(1), torch.zeros(2, 3, 4), torch.zeros(3, 4))


def test_a_record_s_pages_serve_again_but_not_while_it_lives():
    cell, input, state = problem("LSTM", 40, 16, 8, 64)

    def run(input):
        output, _ = fused(cell, input, state)
        return output, output.grad_fn.saved_tensors[-1].data_ptr()

    (kept, address), (other, other_address) = run(input), run(-input)
    assert address != other_address and kept.untyped_storage().resizable()
    del other
    assert run(2 * input)[1] == other_address
    expected = torch.autograd.grad(loop(cell, input, state)[0].sum(), input)
    torch.testing.assert_close(torch.autograd.grad(kept.sum(), input), expected)
