"""The kernels take the caller's axes as they are. That must equal views around a time-major call."""

import pytest
import torch
from namesakes import INPUTS, assert_identical, build, each_cell, each_layer, floats, outcome, random_state
from torch.utils._pytree import tree_map

import fused_rnn


def assert_equals_views_of_time_major(module, input, **keywords):
    is_cell = isinstance(module, torch.nn.RNNCellBase)
    unbatched, swapped = (
        input.dim() == 2 - is_cell,
        getattr(module, "batch_first", False) and input.dim() == 3,
    )

    def through_views(input, state):
        module.batch_first = False
        if unbatched:
            results = module(*tree_map(lambda tensor: tensor.unsqueeze(-2), (input, state)), **keywords)
            return [result.squeeze(-2) for result in floats(results)]
        output, *rest = floats(module(input.transpose(0, 1) if swapped else input, state, **keywords))
        return output.transpose(0, 1) if swapped else output, *rest

    state = tree_map(
        lambda part: torch.stack([part, part], -1)[..., 0].requires_grad_(), random_state(module, input)
    )
    with torch.no_grad():
        inferred = floats(module(input, state, **keywords))
    actual = outcome(module, input.requires_grad_(), state, **keywords)
    expected = outcome(module, input, state, call=through_views)
    assert_identical(actual, expected)
    assert_identical(inferred, expected[0])
    for results in (inferred, actual[0]):
        assert [result.stride() for result in results] == [result.stride() for result in expected[0]]
        assert not any(result._is_view() for result in results)


@each_layer
@pytest.mark.parametrize("shape", [(6, 4), (1, 4), (6, 1), (6,), (1,)], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 3, "bidirectional": True, "dropout": 0.5}, {"bias": False, "dtype": torch.bfloat16}],
    ids=["plain", "stack", "bfloat16"],
)
def test_layers(name, shape, batch_first, options):
    layer = build(fused_rnn, name, batch_first=batch_first, **options).eval()
    input = torch.randn(*shape, 2 * INPUTS, dtype=options.get("dtype"))[..., ::2]
    assert_equals_views_of_time_major(layer, input)


@pytest.mark.parametrize("shape", [(6, 4), (6,)], ids=str)
def test_a_projection_and_every_state(shape):
    layer = build(fused_rnn, "LSTM", num_layers=2, proj_size=2, batch_first=True)
    assert_equals_views_of_time_major(layer, torch.randn(*shape, INPUTS), return_states=True)


@each_cell
@pytest.mark.parametrize("shape", [(4,), (1,), ()], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_cells(name, shape, bias):
    assert_equals_views_of_time_major(build(fused_rnn, name, bias=bias), torch.randn(*shape, INPUTS))
