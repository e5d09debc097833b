"""Every way to differentiate or map a layer, composed: the values, and that the kernels compute them."""

from contextlib import contextmanager

import pytest
import torch
from namesakes import (
    assert_same,
    build,
    each_class,
    each_layer,
    example,
    floats,
    kernel_runs,
    loss_of,
    pair,
    random_state,
)
from own_cells import CELLS, fused, loop, problem
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils._pytree import tree_map

import fused_rnn
from fused_rnn import reference
from fused_rnn._ops import kernels
from fused_rnn._ops.schema import SINGLE_STEP
from fused_rnn._routes import router
from fused_rnn._scan import autograd, layers

DOUBLE = {"dtype": torch.float64}

# Each takes a function f of one pytree, which gives a list of tensors, and a point p.


def scalar(f):
    return lambda p: loss_of(f(p))


def direction(p):
    return tree_map(lambda t: t.detach().cos(), p)


def stacked(p):
    return tree_map(lambda t: torch.stack([t, t / 2, t.sin()], -1), p)


def squares(tree):
    return sum(t.square().sum() for t in floats(tree))


def leaves(p):
    return tree_map(lambda t: t.detach().requires_grad_(), p)


def by_scales(f, p):
    """A function of a few numbers, so that whole Jacobians stay small."""
    return lambda s: f({"x": p["x"] * s[0], "w": tree_map(lambda t: t * s[1], p["w"]), "h": p["h"]})


def last_rows(f):
    return lambda p: f(p)[-1].flatten()[:3]


def penalty(f, p):
    slopes = torch.autograd.grad(loss_of(f(p := leaves(p))), floats(p), create_graph=True)
    return slopes, torch.autograd.grad(squares(slopes), floats(p))


def duals(f, p):
    with forward_ad.dual_level():
        results = f(tree_map(forward_ad.make_dual, p, direction(p)))
        return [tuple(forward_ad.unpack_dual(result)) for result in floats(results)]


def duals_through_backward(f, p):
    p = leaves(p)
    with forward_ad.dual_level():
        slopes = torch.autograd.grad(loss_of(f(tree_map(forward_ad.make_dual, p, direction(p)))), floats(p))
        return [forward_ad.unpack_dual(slope).tangent for slope in slopes]


def then_backward(transform):
    return lambda f, p: torch.autograd.grad(squares(transform(f, p := leaves(p))), floats(p))


def on_vjp(transform):
    """The transform begins after vjp's has ended."""

    def run(f, p):
        results, pull = func.vjp(f, p)
        return transform(lambda cotangents: [t.sin() for t in floats(pull(cotangents))], direction(results))

    return run


def with_shared_weights(g):
    return lambda f, p: func.vmap(lambda x: g(f, p | {"x": x}), -1)(stacked(p["x"]))


def grad(f, p):
    return func.grad(scalar(f))(p)


def jvp(f, p):
    return func.jvp(f, (p,), (direction(p),))


def vmap(f, p):
    return func.vmap(f, -1)(stacked(p))


def of(outer, inner):
    return lambda f, p: outer(lambda q: floats(inner(f, q)), p)


def grad_beside_no_grad(f, p):
    def loss(q):
        with torch.no_grad():
            constants = f(q)
        return loss_of(constants) * loss_of(f(q))

    return func.grad(loss)(p)


def vjp(f, p):
    results, pull = func.vjp(f, p)
    return pull(direction(results))


def jacrev(f, p):
    return func.jacrev(last_rows(f))(p)


def batched_backward(f, p):
    result = f(p := leaves(p))[0]
    return vmap(lambda v: torch.autograd.grad(result, floats(p), v, retain_graph=True), direction(result))


FIRST = {
    "grad": grad,
    "jvp": jvp,
    "penalty": penalty,
    "per sample": with_shared_weights(grad),
    "stacked weights": vmap,
    "jacrev": jacrev,
}
COMPOSED = {
    "duals": duals,
    "duals through backward": duals_through_backward,
    "duals through grad": of(duals, grad),
    "batched backward": batched_backward,
    "grad, then backward": then_backward(grad),
    "jvp, then backward": then_backward(jvp),
    "per sample, then backward": then_backward(with_shared_weights(grad)),
    "no_grad, then backward": then_backward(grad_beside_no_grad),
    "no_grad in vmap, then backward": then_backward(with_shared_weights(grad_beside_no_grad)),
    "grad of grad": of(grad, grad),
    "grad of jvp": of(grad, jvp),
    "grad of vmap": of(grad, vmap),
    "grad of per sample": of(grad, with_shared_weights(grad)),
    "jvp of grad": of(jvp, grad),
    "jvp of vmap": of(jvp, with_shared_weights(lambda f, p: f(p))),
    "jvp of per sample": of(jvp, with_shared_weights(grad)),
    "vmap of grad": of(vmap, grad),
    "vmap of jvp": with_shared_weights(jvp),
    "vmap of per sample": with_shared_weights(with_shared_weights(grad)),
    "grad of vjp": on_vjp(grad),
    "jvp of vjp": on_vjp(jvp),
    "jvp of jvp of vjp": on_vjp(of(jvp, jvp)),
    "third order": of(jvp, of(grad, grad)),
    "hessian": lambda f, p: func.hessian(scalar(by_scales(f, p)))(torch.ones(2, **DOUBLE)),
    "jacrev of jacrev": lambda f, p: func.jacrev(func.jacrev(last_rows(by_scales(f, p))))(
        torch.ones(2, **DOUBLE)
    ),
}
WITHOUT_RULES = {
    "jvp of jvp": of(jvp, jvp),
    "jvp of jvp of grad": of(jvp, of(jvp, grad)),
    "jvp of grad of jvp": of(jvp, of(grad, jvp)),
    "functionalize": lambda f, p: func.functionalize(func.grad(scalar(f)))(p),
    "linearize": lambda f, p: func.linearize(f, p)[1](direction(p)),
}
TRANSFORMS = FIRST | COMPOSED | WITHOUT_RULES


def as_function(module, input, wrap=lambda x: x, **keywords):
    point = {"x": input, "w": module.state_dict(), "h": random_state(module, wrap(input))}

    def run(p):
        torch.manual_seed(2)
        return floats(func.functional_call(module, p["w"], (wrap(p["x"]), p["h"]), keywords))

    return run, point


@contextmanager
def only_fused():
    """Fails where a loop over time runs in Python."""

    def refuse(*arguments):
        raise AssertionError("unfused")

    def stack(call, *own_loop):
        return original(call, *own_loop) if own_loop or call.flags & SINGLE_STEP else refuse()

    original = reference._stack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "_stack", stack)
        patch.setattr("fused_rnn._scan.loop.run_in_python", refuse)
        patch.setattr(autograd, "evaluate", refuse)
        yield


@contextmanager
def on_the_reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "choose_route", lambda *_: router.run_reference)
        patch.setattr(layers, "run_loop", layers.run_in_python)
        yield


def assert_as_the_reference(transform, f, p, is_fused=True):
    with on_the_reference():
        expected = transform(f, p)
    with only_fused() if is_fused else kernel_runs():
        actual = transform(f, p)
    assert all(t.norm() > 0 for t in floats(expected)[:1])
    assert_close(actual, expected)


def assert_close(actual, expected):
    """Higher derivatives have large entries, so each tensor is measured by its largest."""
    for ours, theirs in zip(floats(actual), floats(expected), strict=True):
        scale = theirs.detach().abs().max().clamp(min=1)
        assert_same(ours / scale, theirs / scale)


@each_class
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", ["grad", "jvp", "penalty", "jacrev"])
def test_against_torch_nn(name, transform):
    ours, theirs = pair(name, **DOUBLE)
    (f, p), (expected, _) = (as_function(module, example(name, **DOUBLE)) for module in (ours, theirs))
    assert_same(TRANSFORMS[transform](f, p), TRANSFORMS[transform](expected, p))


def is_fused(transform):
    return transform not in WITHOUT_RULES and "jvp of jvp" not in transform


@pytest.mark.parametrize("transform", [*COMPOSED, *WITHOUT_RULES])
def test_compositions(transform):
    f, p = as_function(build(fused_rnn, "LSTM", **DOUBLE), example("LSTM", 4, 2, **DOUBLE))
    assert_as_the_reference(TRANSFORMS[transform], f, p, is_fused(transform))


RESET = torch.arange(15).view(5, 3) % 4 == 1
OPTIONS = {
    "stack": ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, {}),
    "relu, no bias": ("RNN", {"nonlinearity": "relu", "bias": False}, {"return_states": True}),
    "projection, peephole": ("LSTM", {"proj_size": 2, "peephole": True, "recompute": True}, {}),
    "layer norm": ("LSTM", {"layer_norm": True}, {"lengths": [5, 0, 2]}),
    "reset before": ("GRU", {"reset_after": False, "bidirectional": True}, {"reset": RESET}),
    "mask, zoneout": ("GRU", {"zoneout": 0.3, "layer_norm": True}, {"mask": ~RESET}),
    "activations": (
        "GRU",
        {"activation": nn.ELU(), "gate_activation": lambda x: (x / 5 + 0.5).clamp(0, 1)},
        {},
    ),
}


@pytest.mark.parametrize("transform", FIRST)
@pytest.mark.parametrize("option", OPTIONS)
def test_options(option, transform):
    name, options, keywords = OPTIONS[option]
    layer = build(fused_rnn, name, **options, **DOUBLE).eval()
    shape = (3, 5) if layer.batch_first else (5, 3)
    assert_as_the_reference(
        FIRST[transform], *as_function(layer, example(name, *shape, **DOUBLE), **keywords)
    )


BY_SAMPLE = {name: transform for name, transform in TRANSFORMS.items() if "per sample" in name} | {
    "no_grad": TRANSFORMS["no_grad in vmap, then backward"],
    "vjp": with_shared_weights(vjp),
    "jacrev": with_shared_weights(jacrev),
    "grad of vjp": with_shared_weights(on_vjp(grad)),
    "jvp of vjp": with_shared_weights(on_vjp(jvp)),
    "penalty in grad": with_shared_weights(lambda f, p: func.grad(lambda q: squares(slopes(f, q)))(p)),
    "mapped states": lambda f, p: func.vmap(lambda q: grad(f, p | q), -1)(
        stacked({"x": p["x"], "h": p["h"]})
    ),
    "only states": lambda f, p: func.vmap(lambda h: grad(f, p | {"h": h}), -1)(stacked(p["h"])),
    "only labels": lambda f, p: func.vmap(lambda y: grad(lambda q: [f(q)[0] * y], p))(p["x"].flatten()),
    "mapped weights": of(vmap, grad),
}


def slopes(f, p):
    return torch.autograd.grad(loss_of(f(p)), floats(p), create_graph=True)


@pytest.mark.parametrize("transform", BY_SAMPLE)
def test_compositions_with_a_row_to_a_sample(transform):
    f, p = as_function(build(fused_rnn, "LSTM", **DOUBLE), example("LSTM", 4, 1, **DOUBLE))
    assert_as_the_reference(BY_SAMPLE[transform], f, p)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "RNN"])
@pytest.mark.parametrize(
    "transform", ["grad", "grad, then backward", "per sample", "per sample, then backward"]
)
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_wide_single_step_runs_the_built_in_kernels(name, transform, is_batched, monkeypatch):
    monkeypatch.setattr("fused_rnn._routes.grad._FEWEST_WEIGHTS", 0)
    input = example(name, 1, 1, **DOUBLE)
    f, p = as_function(build(fused_rnn, name, **DOUBLE), input if is_batched else input.squeeze(-2))
    with kernel_runs() as runs:
        assert_as_the_reference(TRANSFORMS[transform], f, p, is_fused=False)
    assert len(runs) == 1


@pytest.mark.parametrize("option", [name for name in OPTIONS if name != "activations"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_per_sample_gradients_take_one_run_of_the_built_in_kernels(option, is_batched, monkeypatch):
    name, options, keywords = OPTIONS[option]
    layer = build(fused_rnn, name, **options, **DOUBLE).eval()
    marks = {
        key: torch.tensor(value) if key == "lengths" else value.T
        for key, value in keywords.items()
        if key != "return_states"
    }

    def loss(weights, sample, marks):
        if is_batched:
            axis = int(not layer.batch_first)
            sample, marks = tree_map(lambda t: t.unsqueeze(min(axis, t.dim())), (sample, marks))
        return loss_of(func.functional_call(layer, weights, sample, keywords | marks))

    gradient, weights = func.grad(loss, (0, 1)), layer.state_dict()
    samples = example(name, 3, 5, **DOUBLE)
    with on_the_reference():
        each = [gradient(weights, x, {key: marks[key][i] for key in marks}) for i, x in enumerate(samples)]
    monkeypatch.setattr(autograd.Kernel, "run", None)
    with kernel_runs() as runs, only_fused():
        actual = func.vmap(gradient, (None, 0, 0))(weights, samples, marks)
    assert len(runs) == 1
    assert_close(actual, tree_map(lambda *parts: torch.stack(parts), *each))


@pytest.mark.parametrize("transform", ["grad", "jvp", "penalty", "same", "different"])
@pytest.mark.parametrize(("batch", "zoneout"), [(4, 0.3), (1, 0.3), (1, 0)])
def test_random_options_draw_as_the_reference_does(transform, batch, zoneout):
    rates = {"dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": zoneout}
    layer = build(fused_rnn, "LSTM", num_layers=2, **rates, **DOUBLE)

    def per_sample(f, p):
        return func.vmap(lambda x: grad(f, p | {"x": x}), -1, randomness=transform)(stacked(p["x"]))

    assert_as_the_reference(
        FIRST.get(transform, per_sample), *as_function(layer, example("LSTM", 6, batch, **DOUBLE))
    )


@pytest.mark.parametrize("transform", FIRST)
def test_packed_input_in_stretches(transform, monkeypatch):
    monkeypatch.setattr(layers, "_STRETCH_COST", 1)
    rates = {"zoneout": 0.3, "recurrent_dropout": 0.3} if transform in ("jvp", "penalty") else {}
    layer = build(fused_rnn, "GRU", bidirectional=True, **rates, **DOUBLE)
    packed = pack_padded_sequence(example("GRU", 9, 5, **DOUBLE), [3, 9, 2, 6, 3], enforce_sorted=False)
    f, p = as_function(layer, packed.data, lambda data: packed._replace(data=data))
    assert_as_the_reference(FIRST[transform], f, p)


@each_layer
def test_double_backward_on_uneven_packed_input_runs_little_padding(name, monkeypatch):
    layer, extents, run = getattr(fused_rnn, name)(8, 64), [], autograd.Kernel.run
    packed = pack_sequence([torch.randn(200, 8)] + [torch.randn(2, 8)] * 100)
    monkeypatch.setattr(autograd.Kernel, "run", lambda *given: extents.append(given[2]) or run(*given))
    torch.autograd.grad(loss_of(layer(packed)), layer.weight_hh_l0, create_graph=True)
    assert sum(steps * batch for steps, batch, _ in extents) == 2 * len(packed.data)


@each_layer
@pytest.mark.parametrize("transform", FIRST)
def test_float32_and_unbatched_input(name, transform):
    layer = build(fused_rnn, name)
    f, p = as_function(layer, example(name)[:, 0])
    with only_fused():
        actual = FIRST[transform](f, p)
    with on_the_reference():
        expected = FIRST[transform](f, tree_map(torch.Tensor.double, p))
    assert_close(actual, tree_map(torch.Tensor.float, expected))


@pytest.mark.parametrize("transform", ["grad", "jvp", "per sample", "grad, then backward"])
@pytest.mark.parametrize("batch", [1, 4])
def test_autocast(transform, batch):
    f, p = as_function(build(fused_rnn, "GRU"), example("GRU", 6, batch))
    cast = torch.autocast("cpu", torch.bfloat16)(f)
    for actual, expected in zip(*(floats(TRANSFORMS[transform](g, p)) for g in (cast, f)), strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("transform", ["jvp", "penalty", "per sample", "jvp of grad"])
@pytest.mark.parametrize("batch", [1, 4])
def test_zeros_that_have_no_memory(transform, batch):
    """sgn gives those as its tangent and as its gradient."""
    f, p = as_function(build(fused_rnn, "LSTM", **DOUBLE), example("LSTM", 6, batch, **DOUBLE))

    def stepped(p):
        output, h, c = f(p | {"x": p["x"].sgn()})
        return [output.sgn() + p["x"].sum(), h, c]

    assert_as_the_reference(TRANSFORMS[transform], stepped, p)


@pytest.mark.parametrize("transform", ["grad", "per sample", "jvp"])
def test_inside_compile_and_under_enable(transform):
    input = example("GRU", 4, 2)
    (ours, p), (theirs, _) = (as_function(layer, input) for layer in pair("GRU"))
    expected = FIRST[transform](ours, p)
    with fused_rnn.enable():
        assert_same(FIRST[transform](theirs, p), expected)

    def functional(p):
        return list(fused_rnn.functional.gru(p["x"], p["w"], p["h"]))

    torch.compiler.reset()
    assert_same(torch.compile(lambda p: FIRST[transform](functional, p), backend="aot_eager")(p), expected)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_enable(transform):
    f, p = as_function(build(nn, "LSTM", **DOUBLE), example("LSTM", 4, 1, **DOUBLE))
    with fused_rnn.enable():
        assert_as_the_reference(TRANSFORMS[transform], f, p, is_fused(transform))


def test_explain_names_the_route():
    def explained(transform, steps=6):
        said = []
        layer, input = build(fused_rnn, "GRU"), example("GRU", steps)
        transform(lambda x: said.append(fused_rnn.explain(layer, x)) or [x], input)
        return said[0]

    assert "threads" in explained(grad) and "through scan" in explained(jvp)
    assert "Unfused" in explained(of(jvp, jvp)) and "Unfused" in explained(grad, steps=3)


def test_grad_runs_the_built_in_kernels_and_nothing_else(monkeypatch):
    f, p = as_function(build(fused_rnn, "LSTM"), example("LSTM"))
    monkeypatch.setattr(autograd.Kernel, "run", None)
    with kernel_runs() as runs, only_fused():
        grad(f, leaves(p))
        on_vjp(lambda pull, cotangents: pull(cotangents))(f, p)
    assert len(runs) == 2


@pytest.mark.parametrize("by_sample", [False, True])
def test_a_module_s_own_parameters_are_constants_to_grad_and_not_to_autograd(by_sample, monkeypatch):
    (ours, theirs), input = pair("GRU", **DOUBLE), example("GRU", **DOUBLE)
    asked, backward = [], kernels.backward
    monkeypatch.setattr(kernels, "backward", lambda *given: asked.append(given[-1]) or backward(*given))

    def slope_of(layer):
        return func.grad(lambda x: loss_of(layer(x)))

    slopes = [
        (func.vmap(slope_of(ours), 1, 1) if by_sample else slope_of(ours))(input),
        slope_of(theirs)(input),
    ]
    assert asked == [[True] + [False] * 6]
    assert_same(
        *(
            torch.autograd.grad(squares(s), list(m.parameters()))
            for s, m in zip(slopes, (ours, theirs), strict=True)
        )
    )


@pytest.mark.parametrize("transform", ["grad", "jvp", "per sample"])
@pytest.mark.parametrize("batch", [1, 4])
def test_errors_are_torch_s(transform, batch):
    f, p = as_function(build(fused_rnn, "GRU"), example("GRU", 6, batch))
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        FIRST[transform](f, p | {"h": p["h"][:, 1:]})


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("transform", ["jvp", "per sample", "jvp of grad"])
def test_scan(name, transform):
    if (name, transform) == ("Deep", "per sample"):
        pytest.skip("torch's GRUCell fails under vmap")
    cell, input, state = problem(name, steps=4)
    point, lengths = {"x": input.detach(), "w": cell.state_dict(), "h": state}, [4, 1, 3]

    def through(run):
        def f(p):
            def step(x, state):
                return func.functional_call(cell, p["w"], (x, state))

            return floats(run(step, p["x"], p["h"], reverse=True, lengths=lengths))

        return TRANSFORMS[transform](f, tree_map(torch.Tensor.detach, point))

    with only_fused():
        actual = through(fused)
    assert_close(actual, through(loop))
