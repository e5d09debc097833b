"""What is kept for the backward pass: safe from edits, fit for hooks, and no larger than it must be."""

from functools import partial

import pytest
import torch
from namesakes import (
    CELLS,
    INPUTS,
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
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fused_rnn


def weight_gradients(module, loss):
    return torch.autograd.grad(loss, list(module.parameters()))


@each_class
@pytest.mark.parametrize("batch_first", [False, True])
def test_numpy_buffers_refilled_before_backward(name, batch_first):
    """torch.nn itself is right only where it happens to copy, so the truth is a run without the edit."""
    ours, theirs = pair(name, **({} if name in CELLS else {"batch_first": batch_first}))
    input = example(name)
    state = random_state(theirs, input)
    expected = weight_gradients(theirs, loss_of(theirs(input, state)))
    buffers = [part.numpy().copy() for part in (input, *floats(state))]
    input, *state = map(torch.from_numpy, buffers)
    loss = loss_of(ours(input, state if len(state) == 2 else state[0]))
    for buffer in buffers:
        buffer[:] = 7
    assert_same(weight_gradients(ours, loss), expected)


@each_layer
def test_residual_added_in_place(name, device):
    def gradients(library):
        torch.manual_seed(0)
        layer = getattr(library, name)(4, 4, batch_first=True).to(device)
        leaf = torch.randn(3, 5, 4, device=device, requires_grad=True)
        features = leaf * 2
        features += layer(features)[0]
        return torch.autograd.grad(loss_of(features), [leaf, *layer.parameters()])

    assert_same(gradients(fused_rnn), gradients(nn))


@each_class
def test_input_edited_where_the_weights_are_frozen(name):
    ours, theirs = (module.requires_grad_(False) for module in pair(name))
    leaf = example(name, requires_grad=True)
    features = leaf * 2
    loss = loss_of(ours(features))
    features.zero_()
    assert_same(torch.autograd.grad(loss, leaf), torch.autograd.grad(loss_of(theirs(leaf * 2)), leaf))


@each_class
def test_an_edit_that_torch_nn_refuses_is_refused(name):
    for module in pair(name):
        input = example(name)
        loss = loss_of(module(input))
        input.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each_class
def test_features_made_in_inference_mode(name, device):
    ours, theirs = pair(name, device=device)
    with torch.inference_mode():
        features = example(name, device=device)
    assert_same(outcome(ours, features), outcome(theirs, features.clone()))


def test_lengths_and_resets_edited_before_backward():
    layer, input = build(fused_rnn, "GRU"), example("GRU")
    lengths, reset = torch.tensor([6, 2, 3, 5]), torch.rand(6, 4) < 0.3
    _, expected = outcome(layer, input, lengths=lengths, reset=reset)
    loss = loss_of(layer(input, lengths=lengths, reset=reset))
    lengths.numpy()[:], reset.numpy()[:] = 1, True
    assert_same(weight_gradients(layer, loss), expected)


@each_layer
@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.parametrize("shape", [(4, 6, INPUTS), (6, INPUTS)])
def test_selective_checkpointing(name, policy, shape, device):
    ours, theirs = pair(name, batch_first=True, num_layers=2, device=device)
    input = torch.randn(shape, device=device, requires_grad=True)

    def choose(_context, op, *_arguments, **_named):
        return policy if op.namespace == "fused_rnn" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, choose)
    call = partial(checkpoint, ours, use_reentrant=False, context_fn=contexts)
    assert_same(outcome(ours, input, call=call), outcome(theirs, input))


def to_int8(tensor):
    scale = tensor.abs().max().float().clamp_min(1e-9) / 127
    return tensor.dtype, scale, (tensor / scale).round().to(torch.int8)


# Each with the relative error that it may cause
HOOKS = {
    "offloaded": (save_on_cpu, 0),
    "copied": (partial(saved_tensors_hooks, torch.clone, torch.clone), 0),
    "bfloat16": (
        partial(saved_tensors_hooks, lambda t: (t.bfloat16(), t.dtype), lambda p: p[0].to(p[1])),
        0.02,
    ),
    "float16": (partial(saved_tensors_hooks, lambda t: (t.half(), t.dtype), lambda p: p[0].to(p[1])), 0.003),
    "int8": (partial(saved_tensors_hooks, to_int8, lambda p: (p[2] * p[1]).to(p[0])), 0.05),
}
MODULES = [
    *[(name, {}) for name in CELLS],
    ("RNN", {"num_layers": 2}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2, "peephole": True}),
    ("LSTM", {"layer_norm": True}),
    ("GRU", {"num_layers": 2, "recompute": True}),
    ("GRU", {"reset_after": False, "zoneout": 0.2, "recurrent_dropout": 0.2}),
]


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("name, options", MODULES)
@pytest.mark.parametrize("ragged", ["no", "lengths", "packed"])
def test_hooks_cost_only_their_own_rounding(hooks, name, options, ragged, device):
    if name in CELLS and ragged != "no":
        pytest.skip("a cell has no sequence")
    module, input = build(fused_rnn, name, **options, device=device), example(name, 11, device=device)
    keywords = {"lengths": [11, 2, 0, 9]} if ragged == "lengths" else {}
    if ragged == "packed":
        input = pack_sequence([input[:length, row] for row, length in enumerate([11, 9, 2, 1])])
    context, allowed = HOOKS[hooks]

    def gradient():
        torch.manual_seed(0)
        loss = sum(part.square().sum() for part in floats(module(input, **keywords)))
        return torch.cat([part.flatten() for part in weight_gradients(module, loss)])

    exact = gradient()
    with context():
        assert (gradient() - exact).norm() <= allowed * exact.norm()


def uneven():
    return pack_sequence([torch.randn(200, INPUTS)] + [torch.randn(2, INPUTS)] * 100)


@each_layer
def test_recompute_saves_less_on_uneven_packed_input(name, device):
    def saved_bytes(recompute):
        sizes = []
        with saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            getattr(fused_rnn, name)(INPUTS, 64, recompute=recompute, device=device)(uneven().to(device))
        return sum(sizes)

    assert saved_bytes(True) < 0.6 * saved_bytes(False)


@each_layer
def test_double_backward_on_uneven_packed_input(name):
    packed = uneven()
    packed.data.requires_grad_()

    def run(module):
        (gradient,) = torch.autograd.grad(loss_of(module(packed)), packed.data, create_graph=True)
        return weight_gradients(module, gradient.square().sum())

    torch.testing.assert_close(*map(run, pair(name, bidirectional=True)), rtol=1e-4, atol=1e-3)
