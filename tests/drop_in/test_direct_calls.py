"""Plain CPU calls skip torch's dispatcher. Whatever depends on the dispatcher must not notice."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fused_rnn import LSTM, GRUCell


class Watch:
    def __init__(self):
        super().__init__()
        self.seen = []

    def watch(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


class WatchFunctions(Watch, TorchFunctionMode):
    __torch_function__ = Watch.watch


class WatchOps(Watch, TorchDispatchMode):
    __torch_dispatch__ = Watch.watch


@pytest.mark.parametrize("mode", [WatchFunctions, WatchOps])
def test_modes_see_the_op_and_it_gives_the_same_bits(mode):
    layer, input = LSTM(5, 9, 3, bidirectional=True), torch.randn(4, 3, 5, requires_grad=True)

    def run():
        output, state = layer(input)
        return output, state, torch.autograd.grad(output.square().sum(), [input, *layer.parameters()])

    with mode() as watch:
        watched = run()
    assert "fused_rnn.forward.default" in watch.seen
    assert "fused_rnn.backward.default" in watch.seen or mode is WatchFunctions  # which autograd.grad leaves
    torch.testing.assert_close(run(), watched, rtol=0, atol=0)


def test_the_profiler_sees_the_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        GRUCell(5, 9)(torch.randn(3, 5))
    assert "fused_rnn::forward" in {event.name for event in profile.events()}


@torch.no_grad()
def test_lazily_negated_tensors():
    cell, input, h = GRUCell(5, 9), torch.randn(3, 5), torch.randn(3, 9)
    wanted = cell(input, h)

    def lazy(tensor):
        return torch._neg_view(-tensor)

    assert torch.equal(cell(lazy(input), h), wanted)
    assert torch.equal(cell(input, lazy(h)), wanted)
    cell.weight_hh = torch.nn.Parameter(lazy(cell.weight_hh))
    assert torch.equal(cell(input, h), wanted)


@torch.no_grad()
def test_results_are_ordinary_tensors():
    result = GRUCell(5, 9)(torch.randn(3, 5))
    assert result.resize_(100).numel() == 100


def test_recycled_records_serve_one_graph_at_a_time():
    layer, inputs = LSTM(4, 64), torch.randn(3, 60, 64, 4)  # 6 MB of records each

    def gradient(output):
        return torch.autograd.grad(output.square().sum(), layer.weight_hh_l0)[0]

    alone = [gradient(layer(input)[0]) for input in inputs]
    outputs = [layer(input)[0] for input in inputs]
    assert all(map(torch.equal, map(gradient, outputs), alone))
