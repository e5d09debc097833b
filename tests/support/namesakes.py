"""Our modules beside their torch.nn namesakes, and what the drop-in and integration tests compare."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import fused_rnn

INPUTS, HIDDEN = 3, 5
LAYERS = ["LSTM", "GRU", "RNN"]
CELLS = ["LSTMCell", "GRUCell", "RNNCell"]
each_layer = pytest.mark.parametrize("name", LAYERS)
each_cell = pytest.mark.parametrize("name", CELLS)
each_class = pytest.mark.parametrize("name", LAYERS + CELLS)


def build(library, name, **options):
    """Seeded, so that both libraries' modules get the same weights."""
    torch.manual_seed(1)
    return getattr(library, name)(INPUTS, HIDDEN, **options)


def pair(name, **options):
    return build(fused_rnn, name, **options), build(nn, name, **options)


def example(name, steps=6, batch=4, **factory):
    return torch.randn((batch, INPUTS) if name in CELLS else (steps, batch, INPUTS), **factory)


def floats(result):
    return [leaf for leaf in tree_leaves(result) if leaf is not None and leaf.is_floating_point()]


def random_state(module, input):
    with torch.no_grad():
        result = module(input)
    return tree_map(torch.randn_like, result if isinstance(module, nn.RNNCellBase) else result[1])


def loss_of(result):
    """Weighs every element of every result differently."""
    return sum((part * (index + 1)).sin().sum() for index, part in enumerate(floats(result)))


def outcome(module, *arguments, call=None, **keywords):
    """A seeded call's results, and the gradients of its parameters and of arguments that want one."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    leaves = [leaf for leaf in [*tensors, *module.parameters()] if leaf.requires_grad]
    torch.manual_seed(2)
    result = (module if call is None else call)(*arguments, **keywords)
    return floats(result), torch.autograd.grad(loss_of(result), leaves)


def assert_same(actual, expected):
    """Equal but for rounding, on the small problems of these tests."""
    tolerance = 1e-11 if floats(expected)[0].dtype == torch.float64 else 2e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Tagger(nn.Module):
    """A parent module, as most of PyTorch's tools want one."""

    def __init__(self, library, name, **options):
        super().__init__()
        self.rnn = build(library, name, **options)
        width = options.get("proj_size") or HIDDEN
        self.head = nn.Linear(width * (2 if options.get("bidirectional") else 1), 2)

    def forward(self, input):
        output, state = self.rnn(input)
        return self.head(output), state


def taggers(name, **options):
    return Tagger(fused_rnn, name, **options), Tagger(nn, name, **options)


class OpLog(TorchDispatchMode):
    """Collects (name, arguments) for every op that runs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.name(), args))
        return op(*args, **kwargs or {})

    def arguments_of(self, name):
        return [arguments for called, arguments in self.calls if called == name]
