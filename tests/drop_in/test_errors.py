"""Bad input: torch.nn's exception types and wording, and clear errors for what torch.nn lacks."""

import re

import pytest
import torch
from namesakes import build, each_cell, each_class, each_layer, example, pair
from torch import nn, zeros
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fused_rnn

# The messages of later versions are the ones that ours follow.
SAME_WORDING = torch.__version__ >= (2, 13)


def raised(call):
    with pytest.raises(Exception, match=r".") as caught:
        call()
    return caught.type, str(caught.value)


def state(name, *shape, **factory):
    h = zeros(shape, **factory)
    return (h, h) if name.startswith("LSTM") else h


def packed(width=3):
    return pack_padded_sequence(zeros(6, 4, width), [2, 6, 1, 3], enforce_sorted=False)


@each_layer
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 1.5},
        {"dropout": True},
        {"hidden_size": 0},
        {"hidden_size": 2.0},
        {"num_layers": 0},
        {"proj_size": -1},
        {"proj_size": 5},
    ],
    ids=str,
)
def test_constructor_errors(name, options):
    arguments = {"input_size": 3, "hidden_size": 5, **options}
    assert raised(lambda: getattr(fused_rnn, name)(**arguments)) == raised(
        lambda: getattr(nn, name)(**arguments)
    )


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="non-zero dropout expects num_layers greater than 1"):
        fused_rnn.GRU(3, 5, dropout=0.5)


LAYER_CALLS = {
    "1-D input": lambda name: (zeros(3),),
    "4-D input": lambda name: (zeros(1, 6, 4, 3),),
    "width": lambda name: (zeros(6, 4, 2),),
    "unbatched width": lambda name: (zeros(6, 2),),
    "no steps": lambda name: (zeros(0, 4, 3),),
    "float64 input": lambda name: (zeros(6, 4, 3).double(),),
    "integer input": lambda name: (zeros(6, 4, 3).long(),),
    "2-D state": lambda name: (zeros(6, 4, 3), state(name, 2, 5)),
    "3-D state unbatched": lambda name: (zeros(6, 3), state(name, 2, 1, 5)),
    "state's layers": lambda name: (zeros(6, 4, 3), state(name, 3, 4, 5)),
    "state's rows": lambda name: (zeros(6, 4, 3), state(name, 2, 1, 5)),
    "state's width": lambda name: (zeros(6, 4, 3), state(name, 2, 4, 6)),
    "unbatched state's width": lambda name: (zeros(6, 3), state(name, 2, 6)),
}
CELL_CALLS = {
    "3-D input": lambda name: (zeros(1, 4, 3),),
    "3-D state": lambda name: (zeros(4, 3), state(name, 1, 4, 5)),
    "width": lambda name: (zeros(4, 2),),
    "state's rows": lambda name: (zeros(4, 3), state(name, 1, 5)),
    "state's width": lambda name: (zeros(4, 3), state(name, 4, 6)),
}


def assert_refused_alike(ours, theirs, arguments):
    kind, message = raised(lambda: theirs(*arguments))
    for mode in (
        torch.enable_grad,
        torch.no_grad,
        torch.autograd.forward_ad.dual_level,
    ):  # the last is unfused
        with mode():
            our_kind, our_message = raised(lambda: ours(*arguments))
        assert our_kind is kind
        assert our_message == message or not SAME_WORDING


@each_layer
@pytest.mark.parametrize("case", LAYER_CALLS)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_layers_refuse_as_torch_does(name, case, dropout):
    assert_refused_alike(*pair(name, num_layers=2, dropout=dropout), LAYER_CALLS[case](name))


@each_cell
@pytest.mark.parametrize("case", CELL_CALLS)
def test_cells_refuse_as_torch_does(name, case):
    assert_refused_alike(*pair(name), CELL_CALLS[case](name))


def test_c_is_checked_apart_from_h():
    assert_refused_alike(*pair("LSTM", proj_size=2), (zeros(6, 4, 3), state("LSTM", 1, 4, 2)))


def test_a_packed_call_names_a_state_that_is_no_tensor():
    with pytest.raises(TypeError, match="hx must be a tensor, got tuple"):
        build(fused_rnn, "GRU")(packed(), state("LSTM", 1, 4, 5))


def test_unknown_nonlinearity():
    assert_refused_alike(*pair("RNNCell", nonlinearity="gelu"), (zeros(4, 3),))
    with pytest.raises(ValueError, match="Unknown nonlinearity 'gelu'"):
        fused_rnn.RNN(3, 5, nonlinearity="gelu")


@each_class
def test_dtypes_and_devices(name):
    layer, input = build(fused_rnn, name), example(name)
    shape = (4, 5) if name.endswith("Cell") else (1, 4, 5)
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        layer(input, state(name, *shape, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="Input and hidden tensors are not at the same device"):
        layer(input, state(name, *shape, device="meta"))
    with pytest.raises(RuntimeError, match="Input and parameter tensors are not at the same device"):
        layer(input.to("meta"))
    with pytest.raises(RuntimeError, match="complex64 is not supported"):
        build(fused_rnn, name, dtype=torch.complex64)(input.to(torch.complex64))


@pytest.mark.parametrize("name", ["LSTM", "LSTMCell"])
def test_an_lstm_wants_two_states(name):
    with pytest.raises(RuntimeError, match="expects two hidden states"):
        build(fused_rnn, name)(example(name), (zeros(1, 4, 5),) * 3)
    with pytest.raises(TypeError, match="must be two tensors"):
        build(fused_rnn, name)(example(name), (None, zeros(1, 4, 5)))


@pytest.mark.parametrize("weight", ["weight_ih_l1", "weight_hh_l0", "bias_hh_l1_reverse", "weight_ch_l0"])
def test_a_misshapen_weight_is_named(weight):
    layer = build(fused_rnn, "LSTM", num_layers=2, bidirectional=True, peephole=True)
    setattr(layer, weight, nn.Parameter(getattr(layer, weight)[..., 1:]))
    with pytest.raises(RuntimeError, match=f"{weight} has shape"):
        layer(example("LSTM"))


def test_another_cell_s_weights_are_refused():
    with pytest.raises(RuntimeError, match="15 rows, which do not make up the LSTM's 4 gates"):
        fused_rnn.functional.lstm(example("LSTM"), build(fused_rnn, "GRU").state_dict())


def test_a_numpy_state_is_named():
    with pytest.raises(TypeError, match="hx must be a tensor, got ndarray"):
        build(fused_rnn, "GRU")(example("GRU"), zeros(1, 4, 5).numpy())


def test_a_missing_weight_is_named():
    layer = build(fused_rnn, "GRU")
    layer.bias_hh_l0 = None
    with pytest.raises(TypeError, match="bias_hh_l0 must be a tensor"):
        layer(example("GRU"))
    del layer.bias_hh_l0
    with pytest.raises(AttributeError, match="bias_hh_l0"):
        layer(example("GRU"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((packed(width=2),), "input.size(-1) must be equal to input_size. Expected 3, got 2"),
        ((packed(), zeros(1, 5, 5)), "Expected hidden size (1, 4, 5), got [1, 5, 5]"),
        ((PackedSequence(zeros(6, 1, 3), torch.tensor([3, 3])),), "input must have 2 dimensions, got 3"),
        ((PackedSequence(zeros(6, 3), torch.tensor([2, 4])),), "must not increase"),
        ((PackedSequence(zeros(6, 3), torch.tensor([7, -1])),), "must be positive"),
        ((PackedSequence(zeros(6, 3), torch.tensor([4, 4])),), "sums to 8, but the packed data has 6 rows"),
    ],
)
def test_packed_input(arguments, message):
    layer = build(fused_rnn, "GRU")
    with pytest.raises(RuntimeError, match=re.escape(message)):
        layer(*arguments)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        fused_rnn.reference.gru(arguments[0], layer.state_dict(), *arguments[1:])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lengths": [6, 7, 1, 1]}, "between 0 and the input's 6 steps, got 7"),
        ({"lengths": [6, -1, 1, 1]}, "got -1"),
        ({"lengths": [6, 1]}, "lengths must have shape (4,), got (2,)"),
        ({"lengths": torch.ones(4, 1).long()}, "lengths must have shape (4,)"),
        ({"lengths": torch.ones(4)}, "lengths must be integers"),
        ({"reset": zeros(4, 6)}, "reset must have the input's shape less its last axis, (6, 4); got (4, 6)"),
        ({"reset": zeros(6)}, "(6, 4); got (6,)"),
        ({"reset": zeros(6, 4) + 0.5}, "only 0 and 1"),
    ],
)
def test_lengths_and_reset(keywords, message):
    layer = build(fused_rnn, "GRU")
    with pytest.raises(ValueError, match=re.escape(message)):
        layer(example("GRU"), **keywords)
    with pytest.raises(ValueError, match=re.escape(message)):
        fused_rnn.reference.gru(example("GRU"), layer.state_dict(), **keywords)


@pytest.mark.parametrize("keywords", [{"lengths": [1] * 4}, {"reset": zeros(6, 4)}, {"return_states": True}])
def test_what_packed_input_excludes(keywords):
    with pytest.raises(ValueError, match="cannot be used with a PackedSequence"):
        build(fused_rnn, "GRU")(packed(), **keywords)


@pytest.mark.parametrize("option", ["zoneout", "recurrent_dropout"])
@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan"), True, "0.1"])
def test_rates(option, rate):
    layer, message = build(fused_rnn, "RNN"), f"{option} should be a number in range"
    with pytest.raises(ValueError, match=message):
        build(fused_rnn, "RNN", **{option: rate})
    with pytest.raises(ValueError, match=message):
        setattr(layer, option, rate)
    with pytest.raises(ValueError, match=message):
        fused_rnn.functional.rnn(example("RNN"), layer.state_dict(), **{option: rate})


def test_options_that_do_not_exist_or_combine():
    for name in ("GRU", "GRUCell"):
        with pytest.raises(ValueError, match="layer_norm cannot be combined with reset_after=False"):
            build(fused_rnn, name, layer_norm=True, reset_after=False)
    for name, option in [("GRU", "peephole"), ("RNN", "layer_norm"), ("LSTMCell", "zoneout")]:
        with pytest.raises(TypeError, match=option):
            build(fused_rnn, name, **{option: True})
    with pytest.raises(TypeError, match="peephole should be of type bool"):
        build(fused_rnn, "LSTM", peephole="yes")
