"""The interface of `functional`, `reference` and the options. Their numbers are tested elsewhere."""

import numpy as np
import pytest
import torch
from namesakes import (
    HIDDEN,
    assert_identical,
    assert_same,
    build,
    example,
    floats,
    outcome,
    random_state,
)
from torch import nn
from torch.utils._pytree import tree_map, tree_structure

import fused_rnn

NOISE = {"dropout": 0.2, "recurrent_dropout": 0.3, "zoneout": 0.4}


@pytest.mark.parametrize("module", [fused_rnn.functional, fused_rnn.reference])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "structure", "keywords"),
    [
        ("LSTM", {"proj_size": 2, "peephole": True, "layer_norm": True}, {"recompute": True}),
        ("GRU", {"bias": False, "layer_norm": True}, {"batch_first": True}),
        ("GRU", {"bidirectional": True}, {"reset_after": False}),
        ("RNN", {}, {"nonlinearity": "relu"}),
    ],
)
def test_functions_return_what_modules_do(module, training, name, structure, keywords):
    layer = build(fused_rnn, name, num_layers=2, **structure, **keywords, **NOISE).double().train(training)
    input, weights = example(name, 4, 4).double(), dict(reversed(list(layer.named_parameters())))
    state, call = random_state(layer, input), {"lengths": [4, 0, 2, 3], "return_states": True}

    def function(input, state, **call):
        return getattr(module, name.lower())(
            input, weights, state, training=training, **keywords, **NOISE, **call
        )

    assert tree_structure(function(input, state, **call)) == tree_structure(layer(input, state, **call))
    assert_same(outcome(layer, input, state, call=function, **call), outcome(layer, input, state, **call))


def test_training_is_off_by_default():
    layer, input = build(fused_rnn, "GRU", num_layers=2, **NOISE), example("GRU")
    assert_identical(fused_rnn.functional.gru(input, layer.state_dict(), **NOISE), layer.eval()(input))


def test_wrong_keys_are_named():
    weights, input = build(nn, "LSTM", proj_size=2).state_dict(), example("LSTM")
    with pytest.raises(ValueError, match=r"unexpected \['weight_hr_l0'\]"):
        fused_rnn.functional.gru(input, weights)
    with pytest.raises(TypeError, match="must map parameter names to tensors"):
        fused_rnn.functional.lstm(input, list(weights.values()))
    del weights["bias_hh_l0"]
    with pytest.raises(ValueError, match=r"missing \['bias_hh_l0'\]"):
        fused_rnn.functional.lstm(input, weights)


def test_option_parameters_and_their_initial_values():
    layer = build(fused_rnn, "LSTM", bidirectional=True, peephole=True, layer_norm=True)
    assert repr(layer) == "LSTM(3, 5, bidirectional=True, peephole=True, layer_norm=True)"
    initial, plain = (
        tree_map(torch.clone, layer.state_dict()),
        build(nn, "LSTM", bidirectional=True).state_dict(),
    )
    assert_identical({key: initial[key] for key in plain}, plain)
    assert len(initial) == len(plain) + 2 * 5 == sum(map(len, layer.all_weights))
    for suffix in ("_l0", "_l0_reverse"):
        peephole = initial["weight_ch" + suffix]
        assert peephole.shape == (3 * HIDDEN,)
        assert 0 < peephole.abs().min() <= peephole.abs().max() <= HIDDEN**-0.5
        for stem, value, gates in [("gain_ih", 1, 4), ("gain_hh", 1, 4), ("gain_c", 1, 1), ("shift_c", 0, 1)]:
            assert initial[f"ln_{stem}{suffix}"].tolist() == [value] * gates * HIDDEN

    for parameter in layer.parameters():
        parameter.data.fill_(7)
    torch.manual_seed(1)
    layer.reset_parameters()
    assert_identical(layer.state_dict(), initial)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"peephole": True, "layer_norm": True}),
        ("GRU", {"layer_norm": True, "bias": False}),
        ("GRU", {"reset_after": False}),
    ],
)
def test_a_cell_with_options_steps_as_the_layer_does(name, options):
    layer, cell = build(fused_rnn, name, **options), build(fused_rnn, name + "Cell", **options)
    assert [key + "_l0" for key in cell.state_dict()] == list(layer.state_dict())
    input, state = example(name), None
    for frame in input:
        state = cell(frame, state)
    assert_same(state, tree_map(lambda part: part[0], layer(input)[1]))


def test_lengths_and_reset_in_every_form():
    layer, input = build(fused_rnn, "LSTM", bidirectional=True), example("LSTM")
    lengths, reset = torch.tensor([6, 0, 2, 5]), torch.rand(6, 4) < 0.4
    expected = layer(input, lengths=lengths, reset=reset, return_states=True)
    for given in [
        (lengths.tolist(), reset.float()),
        (lengths.byte(), reset.int()),
        (lengths.numpy(), reset.numpy()),
    ]:
        assert_identical(layer(input, lengths=given[0], reset=given[1], return_states=True), expected)

    unbatched = layer(input[:, 3], lengths=[5], reset=reset[:, 3], return_states=True)
    assert_same(floats(unbatched), [part[..., 3, :] for part in floats(expected)])

    layer.batch_first = True
    output, *states = layer(input.transpose(0, 1), lengths=lengths, reset=reset.t(), return_states=True)
    assert_identical((output.transpose(0, 1), *states), expected)


def test_rates_may_be_changed_later_and_may_be_one():
    layer, input = build(fused_rnn, "GRU"), example("GRU")
    state = random_state(layer, input)
    layer.zoneout = 1
    assert_identical(layer(input, state)[1], state)
    layer.zoneout, layer.recurrent_dropout = 0, 1
    blind = {**layer.state_dict(), "weight_hh_l0": torch.zeros(3 * HIDDEN, HIDDEN)}
    assert_same(layer(input, state), fused_rnn.functional.gru(input, blind, state))


def test_numpy_switches_and_reversed_arrays():
    layer, input = fused_rnn.LSTM(3, 5, peephole=np.True_), torch.randn(4, 3, 3)
    assert layer.peephole is True
    lengths, reset = np.array([1, 2, 4])[::-1], np.eye(4, 3)[::-1]
    expected = layer(input, lengths=lengths.tolist(), reset=reset.tolist())
    torch.testing.assert_close(layer(input, lengths=lengths, reset=reset), expected, rtol=0, atol=0)
