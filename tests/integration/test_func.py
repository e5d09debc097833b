"""torch.func, forward-mode AD, double backward and activation checkpointing."""

import pytest
import torch
from namesakes import (
    OpLog,
    assert_identical,
    assert_same,
    build,
    each_class,
    each_layer,
    example,
    floats,
    loss_of,
    outcome,
    pair,
    random_state,
)
from torch import func
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import fused_rnn

DOUBLE = {"dtype": torch.float64}  # torch.nn's float64 path has no oneDNN, so it can serve as the yardstick


def stack_of(results):
    return [torch.stack(parts) for parts in zip(*map(floats, results), strict=True)]


def test_a_state_that_outlived_its_transform_still_passes_gradients():
    def gradient(layer):
        def loss(x):
            kept.append(layer(x)[1])
            return kept[-1].sum()

        func.grad(loss)(input)
        return outcome(layer, input, call=lambda x: layer(x, kept[-1]))

    kept, input = [], example("GRU")
    assert_same(*map(gradient, pair("GRU")))


@each_class
def test_vmap_over_inputs(name):
    ours, theirs = pair(name)
    inputs = torch.stack([example(name) for _ in range(3)]).requires_grad_()
    state = random_state(theirs, inputs[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = outcome(ours, inputs, call=lambda xs: func.vmap(ours, (0, None))(xs, state))
    assert "fused_rnn::backward" in {event.name for event in profile.events()}
    assert_same(actual, outcome(theirs, inputs, call=lambda xs: stack_of(theirs(x, state) for x in xs)))


def test_nested_vmap_over_states_and_with_nothing_mapped():
    layer, input = build(fused_rnn, "GRU", num_layers=2), example("GRU")
    states = torch.randn(2, 4, 3, 7, 5)

    def run(state):
        return layer(input, state, return_states=True)

    expected = stack_of(stack_of(map(run, group.unbind(2))) for group in states.unbind(2))
    assert_same(list(func.vmap(func.vmap(run, 2), 2)(states)), expected)
    assert_same(func.vmap(lambda scale: scale * layer(input)[0])(torch.ones(2))[1], layer(input)[0])


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_vmap_obeys_its_randomness_argument(option):
    layer, twins = (
        build(fused_rnn, "GRU", num_layers=2, **{option: 0.5}),
        example("GRU").expand(2, -1, -1, -1),
    )
    assert_same(*func.vmap(layer, randomness="same")(twins)[0])
    assert not torch.allclose(*func.vmap(layer, randomness="different")(twins)[0])


def test_vmap_over_packed_data_and_inside_grad():
    ours, theirs = pair("LSTM")
    packed = pack_padded_sequence(example("LSTM"), [6, 3, 3, 1])
    data = torch.stack([packed.data, -packed.data])

    def final_state(layer):
        return lambda rows: layer(packed._replace(data=rows))[1]

    assert_same(list(func.vmap(final_state(ours))(data)), stack_of(map(final_state(theirs), data)))
    inputs = torch.stack([example("LSTM")] * 2).requires_grad_()
    expected = outcome(theirs, inputs, call=lambda xs: stack_of(map(theirs, xs)))[1][0]
    assert_same(func.grad(lambda xs: loss_of(func.vmap(ours)(xs)))(inputs), expected)


def test_vmap_over_lengths_and_resets():
    layer = build(fused_rnn, "LSTM", bidirectional=True, batch_first=True, peephole=True)

    def run(input, length, reset):
        return layer(input, lengths=length, reset=reset)

    arguments = example("LSTM"), torch.tensor([4, 0, 1, 2, 3, 4]), (torch.rand(6, 4) < 0.3).float()
    assert_same(floats(func.vmap(run)(*arguments)), stack_of(map(run, *arguments)))


@each_class
def test_vmap_over_stacked_weights(name):
    models = [getattr(fused_rnn, name)(3, 5) for _ in range(3)]
    weights, _ = func.stack_module_state(models)
    input = example(name)
    actual = func.vmap(lambda w: func.functional_call(models[0], w, input))(weights)
    assert_same(floats(actual), stack_of(model(input) for model in models))


@each_layer
def test_per_sample_gradients(name):
    ours, theirs = pair(name, num_layers=2, bidirectional=True, batch_first=True)
    gradient = func.grad(lambda w, x: loss_of(func.functional_call(ours, w, x)))
    input = example(name)
    actual = func.vmap(gradient, (None, 0))(dict(ours.named_parameters()), input)
    assert_same(list(actual.values()), stack_of(outcome(theirs, sample)[1] for sample in input))


def test_grad_with_packed_input():
    ours, theirs = pair("GRU", bidirectional=True)
    packed = pack_padded_sequence(example("GRU"), [2, 6, 1, 3], enforce_sorted=False)
    actual = func.grad(lambda w: loss_of(func.functional_call(ours, w, (packed,))))(
        dict(ours.named_parameters())
    )
    assert_same(tuple(actual.values()), outcome(theirs, packed)[1])


@each_class
def test_jvp_and_dual_tensors(name):
    ours, theirs = pair(name, **DOUBLE)
    input, tangent = example(name, **DOUBLE), example(name, **DOUBLE)
    expected = func.jvp(theirs, (input,), (tangent,))
    assert_same(func.jvp(ours, (input,), (tangent,)), expected)
    with forward_ad.dual_level():
        duals = floats(ours(forward_ad.make_dual(input, tangent)))
        assert_same([forward_ad.unpack_dual(dual).tangent for dual in duals], floats(expected[1]))


@each_layer
def test_hessian(name):
    ours, theirs = pair(name, **DOUBLE)
    input = example(name, 3, 2, **DOUBLE)
    expected = torch.autograd.functional.hessian(lambda x: loss_of(theirs(x)), input)
    assert_same(func.hessian(lambda x: loss_of(ours(x)))(input), expected)


@each_class
def test_batched_gradients_of_a_fused_forward(name):
    ours, theirs = pair(name, **DOUBLE)
    input = example(name, 3, 2, **DOUBLE)
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: floats(theirs(x))[0], input)
    assert_same(jacobian(lambda x: floats(ours(x))[0], input, vectorize=True), expected)

    output = floats(ours(input.requires_grad_()))[0]
    basis = torch.eye(output.numel(), **DOUBLE).view(-1, *output.shape)
    rows = func.vmap(lambda v: torch.autograd.grad(output, input, v, retain_graph=True)[0])(basis)
    assert_same(rows.view_as(expected), expected)


def penalty_gradients(layer, input, *state):
    (slope,) = torch.autograd.grad(loss_of(layer(input, *state)), input, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [input, *layer.parameters()])


@each_class
def test_double_backward(name, device):
    ours, theirs = pair(name, **DOUBLE)
    input = example(name, requires_grad=True, **DOUBLE)
    arguments = input, random_state(theirs, input)
    actual = penalty_gradients(ours.to(device), *tree_map(lambda t: t.to(device), arguments))
    assert_same([gradient.cpu() for gradient in actual], penalty_gradients(theirs, *arguments))


def test_double_backward_counts_tied_and_dependent_operands_once():
    def gradients(layer):
        layer.weight_hh_l1 = layer.weight_hh_l0
        input = torch.linspace(-1, 1, 72, **DOUBLE).view(6, 4, 3).requires_grad_()
        first = torch.autograd.grad(
            loss_of(layer(input, layer(input)[1])), [input, *layer.parameters()], create_graph=True
        )
        return first, torch.autograd.grad(loss_of(first), [input, *layer.parameters()])

    assert_same(*map(gradients, pair("LSTM", num_layers=2, **DOUBLE)))


def test_gradgradcheck_with_every_option():
    options = {
        "peephole": True,
        "layer_norm": True,
        "recurrent_dropout": 0.2,
        "zoneout": 0.3,
        "recompute": True,
    }
    layer = build(fused_rnn, "LSTM", bidirectional=True, proj_size=2, **options, **DOUBLE)
    reset = torch.tensor([[0, 0], [1, 0], [0, 0]])

    def run(input):
        torch.manual_seed(0)
        return tuple(floats(layer(input, lengths=[3, 2], reset=reset, return_states=True)))

    input = example("LSTM", 3, 2, requires_grad=True, **DOUBLE)
    assert torch.autograd.gradgradcheck(run, input, fast_mode=True)


@each_class
def test_functional_call_stays_fused(name):
    ours, theirs = pair(name)
    weights, input = {key: 2 * value for key, value in ours.state_dict().items()}, example(name)
    with OpLog() as log:
        actual = func.functional_call(ours, weights, input)
    assert log.arguments_of("fused_rnn::forward")
    assert_same(actual, func.functional_call(theirs, weights, input))
    assert_same(ours(input), theirs(input))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_redraws_the_same_masks(reentrant):
    layer = build(fused_rnn, "GRU", num_layers=2, dropout=0.3, zoneout=0.3, recurrent_dropout=0.3)
    input = example("GRU", requires_grad=True)
    _, expected = outcome(layer, input)
    torch.manual_seed(2)
    loss_of(checkpoint(layer, input, use_reentrant=reentrant)).backward()
    assert_identical([leaf.grad for leaf in (input, *layer.parameters())], expected)
