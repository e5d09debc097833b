"""Without autograd, a module's call is one native function. It must not differ from the long way."""

import pytest
import torch
from namesakes import INPUTS, assert_identical, build, each_cell, each_layer, floats, random_state
from torch.utils._pytree import tree_map, tree_structure

import fused_rnn
from fused_rnn import _cells, _layers


def assert_takes_the_shortcut(monkeypatch, module, input):
    state = tree_map(lambda part: torch.stack([part, part], -1)[..., 0], random_state(module, input))
    for arguments in ((input,), (input, state)):
        long_way = module(*arguments)
        with monkeypatch.context() as patch, torch.no_grad():
            patch.delattr(_layers, "run_stack"), patch.delattr(_cells, "run_stack")
            short_way = module(*arguments)
        assert_identical(short_way, long_way)
        assert tree_structure(short_way) == tree_structure(long_way)
        for short, long in zip(floats(short_way), floats(long_way), strict=True):
            assert short.stride() == long.stride()
            assert not short._is_view()


@each_layer
@pytest.mark.parametrize("shape", [(6, 4), (1, 4), (6, 1), (6,), (1,)], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 3, "bidirectional": True, "dropout": 0.5}, {"bias": False, "dtype": torch.bfloat16}],
    ids=["plain", "stack", "bfloat16"],
)
def test_layers(monkeypatch, name, shape, batch_first, options):
    layer = build(fused_rnn, name, batch_first=batch_first, **options).eval()
    input = torch.randn(*shape, 2 * INPUTS, dtype=options.get("dtype"))[..., ::2]
    assert_takes_the_shortcut(monkeypatch, layer, input)


@pytest.mark.parametrize("shape", [(6, 4), (6,)], ids=str)
def test_a_projection(monkeypatch, shape):
    layer = build(fused_rnn, "LSTM", num_layers=2, proj_size=2, batch_first=True)
    assert_takes_the_shortcut(monkeypatch, layer, torch.randn(*shape, INPUTS))


@each_cell
@pytest.mark.parametrize("shape", [(4,), (1,), ()], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_cells(monkeypatch, name, shape, bias):
    assert_takes_the_shortcut(monkeypatch, build(fused_rnn, name, bias=bias), torch.randn(*shape, INPUTS))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_noise_is_not_skipped(option, training):
    layer, input = build(fused_rnn, "GRU", num_layers=2, **{option: 0.5}), torch.randn(6, 4, INPUTS)
    results = []
    for mode in (torch.enable_grad, torch.no_grad):
        torch.manual_seed(0)
        with mode():
            results.append(layer.train(training)(input))
    assert_identical(*results)


@torch.no_grad()
def test_an_attribute_that_shadows_a_parameter_is_used():
    cell, input = build(fused_rnn, "RNNCell", bias=False), torch.randn(4, INPUTS)
    cell.__dict__["weight_ih"] = torch.zeros_like(cell.weight_ih)
    assert not cell(input).any()


@torch.no_grad()
@pytest.mark.parametrize("name", ["LSTM", "LSTMCell"])
def test_a_state_of_another_dtype_is_refused(name):
    module, input = build(fused_rnn, name), torch.randn(4, INPUTS)
    h, c = random_state(module, input)
    with pytest.raises(RuntimeError, match="same dtype"):
        module(input, (h, c.bfloat16()))
