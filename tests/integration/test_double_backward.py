"""A second backward pass does no needless product, and loses no gradient in saving them."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fused_rnn
from fused_rnn._scan.autograd import Kernel


def penalty(loss, *leaves):
    return sum(slope.square().sum() for slope in grad(loss, leaves, create_graph=True))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_penalty_s_products(name, monkeypatch):
    """The rerun has 2, the slope 2, the slope's adjoint 4 and the rerun's 3."""
    layer, x = getattr(fused_rnn, name)(3, 4), torch.randn(6, 2, 3, requires_grad=True)
    counts, run = [], Kernel.run

    def counted(kernel, *arguments):
        counts.append(sum(stage[0].op in ("product", "outer") for stage in kernel.program.stages))
        return run(kernel, *arguments)

    monkeypatch.setattr(Kernel, "run", counted)
    monkeypatch.setattr("fused_rnn._scan.autograd._WORTH_ASKING", 0)
    grad(penalty(layer(x.clone())[0].square().sum(), x), list(layer.parameters()))
    assert counts == [2, 2, 4, 3]


def with_the_loss(layer, x, weights):
    output, last = layer(x)
    return grad(output.sin().sum() + penalty(last[0].sum(), x), [x, *weights])


def two_penalties(layer, x, weights):
    output, _ = layer(x)
    return grad(penalty(output.sin().sum(), x) + penalty(output.square().sum(), weights[1]), weights)


def one_layer_twice(layer, x, weights):
    return grad(penalty(layer(layer(x)[0][..., :3])[0].sin().sum(), x), [x, *weights])


def pass_after_pass(layer, x, weights):
    loss = layer(x)[0].sin().sum()
    total = penalty(loss, x)
    wanted = [(total, weights), (loss, weights), (total + loss, [x]), (total, weights[-1:]), (loss, [x])]
    return [grad(result, leaves, retain_graph=True) for result, leaves in wanted]


def third_order(layer, x, weights):
    return grad(penalty(penalty(layer(x)[0].sin().sum(), x), weights[0]).sqrt(), [x, *weights])


def only_the_seed(layer, x, weights):
    output, _ = layer(x)
    seed = torch.zeros_like(output, requires_grad=True)
    (slope,) = grad(output, x, seed, create_graph=True)
    return grad(slope, seed, x.cos(), retain_graph=True), grad(output.sum(), weights)


def batched(layer, x, weights):
    (slope,) = grad(layer(x)[0].sin().sum(), x, create_graph=True)
    return grad(slope, weights, torch.stack([x.cos(), x.sin()]).detach(), is_grads_batched=True)


def after_a_pass_that_failed(layer, x, weights):
    output, _ = layer(x)
    loss = output.sin().sum()
    total = penalty(loss, x)
    with output.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        grad(total, weights, retain_graph=True)
    return grad(loss, weights, retain_graph=True), grad(total, weights)


def checkpointed(layer, x, weights):
    output = checkpoint(lambda x: layer(x.tanh())[0], x, use_reentrant=False)
    (output.sum() + penalty(output.sin().sum(), x)).backward()
    return [leaf.grad for leaf in (x, *weights)]


USES = [with_the_loss, two_penalties, one_layer_twice, pass_after_pass, third_order, only_the_seed, batched]
USES += [after_a_pass_that_failed, checkpointed]


def results_of(library, use, name="LSTM", **options):
    torch.manual_seed(0)
    layer = getattr(library, name)(3, 4, dtype=torch.float64, **options)
    x = torch.randn(5, 4, 3, dtype=torch.float64, requires_grad=True)
    return use(layer, x, list(layer.parameters()))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "options",
    [{}, {"name": "GRU", "num_layers": 2, "bidirectional": True, "batch_first": True}],
    ids=["1", "4"],
)
def test_against_torch_nn(use, options):
    torch.testing.assert_close(results_of(fused_rnn, use, **options), results_of(nn, use, **options))


def test_an_input_that_is_detached_between_the_passes_keeps_its_place_in_the_first_graph():
    def use(layer, x, weights):
        output, _ = layer(features := x * 2)
        features.detach_()
        (slope,) = grad(output.sum(), weights[0], create_graph=True)
        return grad(output.sin().sum() + 0 * slope.sum(), x)

    torch.testing.assert_close(results_of(fused_rnn, use), results_of(nn, use))
