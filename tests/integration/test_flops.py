"""FlopCounterMode, against what it counts for torch.nn's own products."""

import subprocess
import sys

import pytest
import torch
from namesakes import build, each_class, example, loss_of, pair, random_state
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import fused_rnn

DOUBLE = {"dtype": torch.float64}  # oneDNN's op has no formula


def counts(module, *arguments):
    with FlopCounterMode(display=False) as forward:
        loss = loss_of(module(*arguments))
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    return forward.get_total_flops(), backward.get_total_flops()


def assert_counted_alike(name, wants_input, **options):
    ours, theirs = pair(name, **options, **DOUBLE)
    input = example(name, requires_grad=wants_input, **DOUBLE)
    state = tree_map(torch.Tensor.requires_grad_, random_state(theirs, input))
    assert counts(ours, input, state) == counts(theirs, input, state) > (0, 0)


@each_class
@pytest.mark.parametrize("wants_input", [False, True])
def test_every_class(name, wants_input):
    assert_counted_alike(name, wants_input)


def test_a_stack():
    assert_counted_alike("LSTM", False, num_layers=2, bidirectional=True, proj_size=2, batch_first=True)


def test_frozen_layers_and_recompute():
    layer = build(fused_rnn, "RNN", num_layers=2, recompute=True)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name == "weight_hh_l1")
    product = 2 * 6 * 4 * 5 * 5
    assert counts(layer, example("RNN"))[1] == (2 + 1 + 1) * product


def test_where_triton_may_be_imported_the_counter_is_left_until_it_has_been():
    script = """
import sys, torch
torch.version.cuda, cuda = "12.8", torch.version.cuda
import fused_rnn
assert "torch.utils.flop_counter" not in sys.modules
torch.version.cuda = cuda
from torch.utils.flop_counter import FlopCounterMode
layer = fused_rnn.RNN(2, 3)
with FlopCounterMode(display=False) as counter:
    layer(torch.zeros(1, 2))
assert counter.get_total_flops() == 30
"""
    subprocess.run([sys.executable, "-c", script], check=True)
