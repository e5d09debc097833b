"""from_keras against Keras 3 on torch, and under `-m slow` against Keras 2, where tf_keras is installed."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from namesakes import HIDDEN, INPUTS, assert_identical, assert_same, floats

import fused_rnn

pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached", "ignore:__array__")
KINDS = [
    ("LSTM", {}),
    ("GRU", {}),
    ("GRU", {"reset_after": False}),
    ("SimpleRNN", {}),
    ("SimpleRNN", {"activation": "relu"}),
]
STEPS, BATCH = 6, 4
EVERYTHING = {"return_sequences": True, "return_state": True}


@pytest.fixture(scope="module", params=["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def keras(request):
    return pytest.importorskip(request.param)


def built(layer):
    """With random weights, since Keras starts its biases at zero."""
    layer(np.zeros((BATCH, STEPS, INPUTS), "float32"))
    layer.set_weights([torch.randn(w.shape).numpy() / 2 for w in layer.get_weights()])
    return layer


def call(keras, layer, input, state=None, mask=None):
    """Keras's results as a list of tensors."""
    convert = keras.ops.convert_to_tensor if hasattr(keras, "ops") else keras.backend.constant
    keywords = {} if state is None else {"initial_state": [convert(part.numpy()) for part in state]}
    if mask is not None:
        keywords["mask"] = convert(mask.numpy(), "bool")
    results = layer(convert(input.numpy()), **keywords)
    results = results if isinstance(results, list | tuple) else [results]
    return [r.detach().cpu() if isinstance(r, torch.Tensor) else torch.tensor(r.numpy()) for r in results]


def in_keras_order(state):
    """Keras lists one direction's h and c, then the other's."""
    return [part[direction] for direction in range(len(floats(state)[0])) for part in floats(state)]


def assert_reproduced(keras, layer, has_state=False, lengths=None):
    ours, input = fused_rnn.from_keras(layer), torch.randn(BATCH, STEPS, INPUTS)
    state = mask = None
    with torch.no_grad():
        if has_state:
            state = ours(input)[1]
        if lengths is not None:
            mask = torch.arange(STEPS) < torch.tensor(lengths).unsqueeze(1)
        output, final = ours(input, state, lengths=lengths)
    expected = call(keras, layer, input, in_keras_order(state) if has_state else None, mask)
    assert_same(floats(output) + in_keras_order(final), expected)
    return ours


@settings(max_examples=120)
@given(
    kind=st.sampled_from(KINDS),
    use_bias=st.booleans(),
    go_backwards=st.booleans(),
    merge_mode=st.sampled_from(["alone", "concat", "sum", "mul", "ave", None]),
    has_state=st.booleans(),
    lengths=st.sampled_from([None, [6, 1, 4, 3]]),
)
def test_results_are_keras_s(keras, kind, use_bias, go_backwards, merge_mode, has_state, lengths):
    def make(go_backwards):
        settings = {"use_bias": use_bias, "go_backwards": go_backwards, "zero_output_for_mask": True}
        return getattr(keras.layers, kind[0])(HIDDEN, **kind[1], **settings, **EVERYTHING)

    layer = make(go_backwards)
    if merge_mode != "alone":
        layer = keras.layers.Bidirectional(layer, merge_mode, backward_layer=make(not go_backwards))
    ours = assert_reproduced(keras, built(layer), has_state, lengths)
    assert ours.batch_first and not ours.training
    assert (type(ours).__module__ == "fused_rnn") == (merge_mode in ("alone", "concat") and not go_backwards)


def test_keras_s_default_result_is_the_final_h(keras):
    layer = built(keras.layers.Bidirectional(keras.layers.LSTM(HIDDEN)))
    input, seed = torch.randn(BATCH, STEPS, INPUTS), torch.get_rng_state()
    _, (h, _) = fused_rnn.from_keras(layer)(input)
    assert torch.equal(torch.get_rng_state(), seed)
    assert_same([torch.cat(list(h), -1)], call(keras, layer, input))


def test_directions_may_differ_in_their_bias_and_in_being_trained(keras):
    backward = keras.layers.GRU(HIDDEN, go_backwards=True, **EVERYTHING)
    layer = keras.layers.Bidirectional(
        keras.layers.GRU(HIDDEN, use_bias=False, **EVERYTHING), backward_layer=backward
    )
    built(layer).backward_layer.trainable = False
    ours = assert_reproduced(keras, layer)
    assert [parameter.requires_grad for parameter in ours.parameters()] == [True] * 4 + [False] * 4


def test_dropout_acts_in_training_with_one_mask_for_all_steps(keras):
    layer = keras.layers.SimpleRNN(HIDDEN, dropout=0.25, recurrent_dropout=0.5, **EVERYTHING)
    ours = assert_reproduced(keras, built(layer))
    assert ours.recurrent_dropout == 0.5
    input = torch.randn(400, STEPS, INPUTS, requires_grad=True)
    assert_same(fused_rnn.Stream(ours, 400)(input.detach().transpose(0, 1)), ours(input)[0].transpose(0, 1))

    ours.recurrent_dropout = 0.0
    output = ours.train()(input)[0]
    kept = torch.autograd.grad(output.sum(), input)[0].ne(0).any(1, keepdim=True)
    assert 0.7 < kept.float().mean() < 0.8
    assert_same(output, ours.eval()(input * kept / 0.75)[0])


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_the_dtype_is_kept(keras, dtype):
    layer = keras.layers.LSTM(
        HIDDEN, dtype=dtype, kernel_initializer="normal", recurrent_initializer="normal"
    )
    layer.build((BATCH, STEPS, INPUTS))
    weight = fused_rnn.from_keras(layer).weight_ih_l0
    assert weight.dtype == getattr(torch, dtype)
    assert_identical(weight.double(), torch.tensor(layer.get_weights()[0].T.astype("float64")))


def test_time_major(keras):
    if hasattr(keras, "ops"):
        pytest.skip("only Keras 2 has it")
    layer, input = built(keras.layers.GRU(HIDDEN, time_major=True, **EVERYTHING)), torch.randn(7, 2, INPUTS)
    assert_same(fused_rnn.from_keras(layer)(input)[0], call(keras, layer, input)[0])


FUNCTIONS = "hard_sigmoid relu linear elu selu gelu swish mish softsign softplus exponential sigmoid tanh"
ONLY_IN_KERAS_3 = ["relu6", "leaky_relu", "hard_tanh", "hard_silu"]


@pytest.mark.filterwarnings("error:fused_rnn runs this cell")
@pytest.mark.parametrize("function", FUNCTIONS.split() + ONLY_IN_KERAS_3)
def test_activations(keras, function):
    if function in ONLY_IN_KERAS_3 and not hasattr(keras, "ops"):
        pytest.skip("only Keras 3 has it")
    for name, options in KINDS[:3]:
        for setting in ("activation", "recurrent_activation"):
            layer = built(getattr(keras.layers, name)(HIDDEN, **options, **{setting: function}, **EVERYTHING))
            if function == "exponential":  # which would overflow
                layer.set_weights(
                    [w / 8 - 2 * (w.shape[0] not in (INPUTS, HIDDEN)) for w in layer.get_weights()]
                )
            ours, input = (
                pickle.loads(pickle.dumps(fused_rnn.from_keras(layer))),
                torch.randn(BATCH, 3, INPUTS),
            )
            output, state = ours(input)
            assert_same([output, *in_keras_order(state)], call(keras, layer, input))


def test_hard_sigmoid_in_both_directions_with_padding(keras):
    layer = keras.layers.LSTM(HIDDEN, recurrent_activation="hard_sigmoid", **EVERYTHING)
    ours = assert_reproduced(keras, built(keras.layers.Bidirectional(layer)), True, [6, 1, 4, 3])
    assert f"gate_activation=hard_sigmoid({'0.166667' if hasattr(keras, 'ops') else '0.2'}, 0.5)" in str(ours)


@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("lengths", [None, [6, 1, 4, 3]])
def test_a_mask_with_holes(keras, go_backwards, lengths):
    settings = {"go_backwards": go_backwards, "zero_output_for_mask": True}
    layer = built(keras.layers.GRU(HIDDEN, **settings, **EVERYTHING))
    ours, input, mask = (
        fused_rnn.from_keras(layer),
        torch.randn(BATCH, STEPS, INPUTS),
        torch.rand(BATCH, STEPS) < 0.6,
    )
    live = mask & (torch.arange(STEPS) < torch.tensor(lengths or [STEPS]).unsqueeze(1))
    output, h = ours(input, mask=mask, lengths=lengths)
    assert_same([output, h[0]], call(keras, layer, input, mask=live))
    assert_same(ours(input[0], mask=mask[0])[0], output[0])
    with pytest.raises(ValueError, match="mask must have the input's shape"):
        ours(input, mask=mask.T)


def tanh(x):
    return 2 * x


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("LSTM", {"recurrent_activation": "softmax"}, "recurrent_activation='softmax'"),
        ("GRU", {"activation": tanh}, ": activation=<function tanh"),
        ("SimpleRNN", {"activation": "sigmoid"}, ": activation=sigmoid"),
        ("SimpleRNN", {"activation": tanh}, ": activation=<function tanh"),
        ("GRU", {"stateful": True}, "stateful=True"),
    ],
)
def test_what_cannot_be_reproduced_is_named(keras, name, options, message):
    layer = built(getattr(keras.layers, name)(HIDDEN, name="the_one", **options))
    with pytest.raises(ValueError, match=f"'the_one'.*{message}"):
        fused_rnn.from_keras(layer)


def test_a_stateful_layer_imports_as_its_error_says(keras):
    layer, chunks = built(keras.layers.GRU(HIDDEN, stateful=True)), torch.randn(2, BATCH, STEPS, INPUTS)
    layer.reset_states()
    expected = [call(keras, layer, chunk) for chunk in chunks][-1]
    layer.stateful = False
    ours = fused_rnn.from_keras(layer)
    assert_same(list(ours(chunks[1], ours(chunks[0])[1])[1]), expected)


@pytest.mark.parametrize(
    ("name", "options", "setting"),
    [("LSTM", {}, "class"), ("GRU", {"units": 2}, "units"), ("GRU", {"reset_after": False}, "reset_after")],
)
def test_directions_that_differ_are_refused(keras, name, options, setting):
    backward = getattr(keras.layers, name)(**{"units": HIDDEN, "go_backwards": True} | options)
    layer = built(keras.layers.Bidirectional(keras.layers.GRU(HIDDEN), backward_layer=backward))
    with pytest.raises(ValueError, match=f"backward_layer differs from the forward one in {setting}"):
        fused_rnn.from_keras(layer)


def test_other_things_are_refused(keras):
    class LSTM(keras.layers.LSTM):
        pass

    with pytest.raises(ValueError, match="no weights until it is built"):
        fused_rnn.from_keras(keras.layers.GRU(HIDDEN))
    for layer in (LSTM(HIDDEN), keras.layers.RNN(keras.layers.GRUCell(HIDDEN))):
        with pytest.raises(ValueError, match="may compute anything"):
            fused_rnn.from_keras(built(layer))
    for other in (keras.layers.Dense(2), torch.nn.LSTM(2, 2), None):
        with pytest.raises(TypeError, match="expected one of Keras's LSTM, GRU, SimpleRNN, Bidirectional"):
            fused_rnn.from_keras(other)

    layer = built(keras.layers.GRU(HIDDEN))
    config = layer.get_config()
    layer.get_config = lambda: config | {"from_the_future": 1}
    with pytest.raises(ValueError, match="from_the_future=1 is unknown"):
        fused_rnn.from_keras(layer)


def test_what_belongs_to_the_training_loop_is_named(keras):
    extras = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "recurrent_constraint": "non_neg"}
    with pytest.warns(UserWarning, match=", ".join(extras)):
        assert_reproduced(keras, built(keras.layers.LSTM(HIDDEN, **extras, **EVERYTHING)))
    mixed, plain = keras.layers.GRU(HIDDEN, dtype="mixed_bfloat16"), built(keras.layers.GRU(HIDDEN))
    mixed.build((BATCH, STEPS, INPUTS))
    with pytest.warns(UserWarning, match="mixed_bfloat16"):
        assert fused_rnn.from_keras(mixed).weight_ih_l0.dtype == torch.float32
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fused_rnn.from_keras(plain)
