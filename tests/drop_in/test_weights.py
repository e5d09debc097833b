"""Weights are read by name on every call, however they got there."""

import copy
from functools import partial

import pytest
import torch
from namesakes import assert_same, build, each_class, example, loss_of, outcome, pair
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_rnn


def recurrent_name(name):
    return "weight_hh" if name.endswith("Cell") else "weight_hh_l0"


@each_class
@pytest.mark.parametrize("steps", [1, 40])
def test_edits_that_leave_no_trace_are_seen(name, steps):
    ours, theirs = pair(name)
    input = example(name, steps)
    with torch.no_grad():
        ours(input)
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.detach().numpy()[...] *= -0.5
        assert_same(ours(input), theirs(input))


@each_class
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "apply",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
    ids=["weight_norm hook", "weight_norm", "orthogonal", "prune"],
)
def test_reparametrized_weights_train_alike(name, apply):
    modules, input = pair(name), example(name)
    for module in modules:
        torch.manual_seed(0)
        apply(module, recurrent_name(name))
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(module(input)).backward()
            optimizer.step()
    assert_same(outcome(modules[0], input), outcome(modules[1], input))


@each_class
def test_weight_drop_by_setattr(name):
    def dropping(module):
        module.raw = module._parameters.pop(recurrent_name(name))

        def call(input):
            setattr(module, recurrent_name(name), nn.functional.dropout(module.raw, 0.5))
            return module(input)

        return [outcome(module, input, call=call) for input in inputs]

    inputs = example(name), example(name)
    assert_same(*map(dropping, pair(name)))


@each_class
def test_a_parametrization_runs_once_a_call_and_deepcopy_follows(name):
    class Doubles(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return 2 * weight

    (ours, theirs), input, doubles = pair(name), example(name), Doubles()
    parametrize.register_parametrization(ours, recurrent_name(name), doubles)
    getattr(theirs, recurrent_name(name)).data *= 2
    doubles.calls = 0
    assert_same(ours.float()(input), theirs(input))
    assert doubles.calls == 1
    assert_same(copy.deepcopy(ours)(input), theirs(input))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_torch_s_own_forward_sees_a_parametrized_weight(name):
    ours, theirs = (parametrizations.weight_norm(module, "weight_hh_l0") for module in pair(name))
    input = example(name)
    assert_same(outcome(ours, input, call=partial(getattr(nn, name).forward, ours)), outcome(theirs, input))


def test_whatever_attribute_access_gives_is_used():
    class Halves(fused_rnn.GRU):
        def __getattr__(self, name):
            found = super().__getattr__(name)
            return found / 2 if name == "weight_hh_l0" else found

    (shadowed, theirs), intercepted, input = pair("GRU"), Halves(3, 5), example("GRU")
    intercepted.load_state_dict(theirs.state_dict())
    theirs.weight_hh_l0.data /= 2
    shadowed.__dict__["weight_hh_l0"] = theirs.weight_hh_l0
    assert_same(shadowed(input), theirs(input))
    assert_same(intercepted(input), theirs(input))


def test_a_cell_with_one_bias():
    ours, theirs = pair("GRUCell")
    ours.bias_ih = theirs.bias_ih = None
    input = example("GRUCell")
    assert_same(outcome(ours, input), outcome(theirs, input))


@each_class
def test_meta_device_then_to_empty(name):
    theirs, input = build(nn, name), example(name)
    with torch.device("meta"):
        ours = build(fused_rnn, name)
    actual, expected = outcome(ours, input.to("meta")), outcome(theirs, input)
    assert [t.shape for part in actual for t in part] == [t.shape for part in expected for t in part]
    ours.to_empty(device="cpu")
    torch.manual_seed(1)
    ours.reset_parameters()
    assert_same(outcome(ours, input), expected)


@each_class
def test_loading_by_assignment(name):
    ours, theirs, input = build(fused_rnn, name, device="meta"), build(nn, name), example(name)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    assert_same(ours(input), theirs(input))


@each_class
def test_data_parallel_and_its_replicas(name, device):
    ours, theirs = pair(name, device=device)
    input = example(name, device=device)
    if device == "cuda" or not torch.cuda.is_available():  # DataParallel takes any GPU that it finds
        parallel = nn.DataParallel(ours, dim=input.dim() - 2)
        assert_same(outcome(parallel, input), outcome(theirs, input))

    replica = ours._replicate_for_data_parallel()  # as torch.nn.parallel.replicate makes one for each GPU
    for key, parameter in ours.named_parameters():
        setattr(replica, key, parameter.clone())
    assert_same(outcome(ours, input, call=replica), outcome(theirs, input))
