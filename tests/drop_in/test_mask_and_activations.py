"""`mask`, `activation` and `gate_activation`, against loops written here."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from namesakes import HIDDEN, assert_same, build, each_layer, example, floats, outcome, random_state
from own_cells import loop
from problems import ALL_OPTIONS, Trial, each_cell_with
from torch import nn
from torch.utils._pytree import tree_map

import fused_rnn

pytestmark = pytest.mark.filterwarnings("error:fused_rnn runs this cell")
ACTIVATIONS = {"activation": F.softsign, "gate_activation": F.hardsigmoid}


def by_hand(layer, input, state, activation=torch.tanh, gate_activation=torch.sigmoid, **marks):
    """A stack of torch.nn's equations."""
    states, finals = floats(state), []

    def cell(x, state):
        w_ih, w_hh, b_ih, b_hh = layer.all_weights[len(finals)]
        a, e = (F.linear(*given).split(HIDDEN, 1) for given in ((x, w_ih, b_ih), (state[0], w_hh, b_hh)))
        if len(a) == 1:
            return (torch.tanh(a[0] + e[0]),)
        first, second = gate_activation(a[0] + e[0]), gate_activation(a[1] + e[1])
        if len(a) == 3:
            return ((1 - second) * activation(a[2] + first * e[2]) + second * state[0],)
        c = second * state[1] + first * activation(a[2] + e[2])
        return gate_activation(a[3] + e[3]) * activation(c), c

    for _ in range(layer.num_layers):
        outputs = []
        for reverse in range(1 + layer.bidirectional):
            initial = tuple(part[len(finals)] for part in states)
            output, final = loop(cell, input, initial, reverse, layer.batch_first, **marks)
            outputs.append(output)
            finals.append(final)
        input = torch.cat(outputs, -1)
    return input, [torch.stack(parts) for parts in zip(*finals, strict=True)]


def marks_for(given, input):
    marks = {"mask": torch.rand(input.shape[:2]) < 0.6, "reset": torch.rand(input.shape[:2]) < 0.3}
    marks = tree_map(lambda value: value.to(input.device), marks) | {"lengths": [6, 0, 3, 5, 6, 1]}
    return {key: value for key, value in marks.items() if key in given}


@each_layer
@pytest.mark.parametrize("given", ["mask", "mask reset", "mask lengths reset batch_first"])
def test_mask(name, given, device):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": "batch_first" in given}
    layer, input = build(fused_rnn, name, **options).to(device), example(name, 6, 6, device=device)
    marks, state = marks_for(given, input), tree_map(torch.Tensor.requires_grad_, random_state(layer, input))
    input = input.masked_fill(~marks["mask"][..., None], torch.nan).requires_grad_()
    expected = outcome(layer, input, state, call=lambda *given: by_hand(layer, *given, **marks))
    assert_same(outcome(layer, input, state, **marks), expected)


def test_left_padding_is_the_short_sequence():
    layer, input = build(fused_rnn, "LSTM", bidirectional=True, layer_norm=True), example("LSTM")[:, 0]
    output, final, histories = layer(input, mask=[0, 0, 1, 1, 1, 1], return_states=True)
    assert_same(tree_map(lambda t: t[2:], (output, histories)), layer(input[2:], return_states=True)[::2])
    assert_same(final, layer(input[2:])[1])
    assert not any(part[:2].any() for part in (output, *histories))


def test_mask_under_the_other_routes():
    layer, input, mask = build(fused_rnn, "GRU"), example("GRU"), torch.rand(6, 4) < 0.6
    weights, expected = dict(layer.named_parameters()), layer(input, mask=mask)
    for module in (fused_rnn.functional, fused_rnn.reference):
        assert_same(module.gru(input, weights, mask=mask), expected)
    compiled = torch.compile(fused_rnn.functional.gru, backend="aot_eager", fullgraph=True)
    assert_same(compiled(input, weights, mask=mask), expected)
    program = torch.export.export(layer, (input,), {"mask": ~mask}).module()
    assert_same(program(input, mask=mask), expected)


def test_a_bad_mask_is_named():
    layer, input = build(fused_rnn, "GRU"), example("GRU")
    with pytest.raises(ValueError, match=r"mask must have the input's shape less its last axis, \(6, 4\)"):
        layer(input, mask=torch.ones(4, 6))
    with pytest.raises(ValueError, match="mask must be bool"):
        layer(input, mask=torch.rand(6, 4))
    with pytest.raises(ValueError, match=r"mask, .* PackedSequence"):
        layer(nn.utils.rnn.pack_sequence([input[:, 0]]), mask=torch.ones(6, 1))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("given", ["", "mask lengths reset"])
@pytest.mark.parametrize(
    "functions", [ACTIVATIONS, {"activation": torch.relu}, {"gate_activation": lambda x: x.sin()}]
)
def test_activations(name, given, functions, device):
    layer = build(fused_rnn, name, num_layers=2, bidirectional=True, **functions).to(device)
    input = example(name, 6, 6, device=device, requires_grad=True)
    marks, state = marks_for(given, input), tree_map(torch.Tensor.requires_grad_, random_state(layer, input))
    expected = outcome(layer, input, state, call=lambda *given: by_hand(layer, *given, **functions, **marks))
    assert_same(outcome(layer, input, state, **marks), expected)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_cell_and_a_stream_with_activations_follow_the_layer(name):
    layer, cell = build(fused_rnn, name, **ACTIVATIONS), build(fused_rnn, f"{name}Cell", **ACTIVATIONS)
    input, state = example(name), None
    output, final = layer(input)
    for frame in input:
        state = cell(frame, state)
    assert_same(state, tree_map(lambda part: part[0], final))
    for source in (layer, cell):
        stream = fused_rnn.Stream(source, 4)
        first = stream(input[:2])
        stream = pickle.loads(pickle.dumps(stream))
        assert_same(torch.cat([first, torch.stack([stream(frame) for frame in input[2:]])]), output)


@pytest.mark.parametrize(
    "problem",
    [
        problem.using(dtype=torch.float64)
        for problem in each_cell_with(
            [f"{ALL_OPTIONS} return_states", "packed dropout zoneout eval no_state"]
        )
        if not problem.cell.startswith("rnn")
    ],
    ids=str,
)
def test_activations_combine_with_every_option(problem):
    """tanh under another name must give what the built-in cells give."""
    trial = Trial(problem)
    expected = trial.run()
    trial.layer.activation = lambda x: x.tanh()
    assert "lambda" in repr(trial.layer)
    torch.testing.assert_close(trial.run(), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("shape", [(6, 4, 3), (6, 3), (4, 1, 3)])
@pytest.mark.parametrize(("is_masked", "activation"), [(False, F.elu), (True, None), (True, F.elu)])
def test_the_input_may_be_refilled_and_the_results_edited(shape, is_masked, activation):
    layer = build(fused_rnn, "LSTM", batch_first=True, activation=activation)
    input = torch.randn(shape)
    marks = {"mask": torch.rand(shape[:-1]) < 0.7} if is_masked else {}
    expected = torch.autograd.grad(layer(input, **marks)[0].relu().sum(), list(layer.parameters()))
    buffer = input.numpy().copy()
    results = layer(torch.from_numpy(buffer), **marks)
    buffer[:] = 7
    for mask in marks.values():
        mask.logical_not_()
    assert_same(torch.autograd.grad(results[0].relu_().sum(), list(layer.parameters())), expected)
    assert not any(part.detach_().requires_grad for part in floats(results))


def test_recompute_saves_less_with_activations_too():
    def saved_bytes(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
            fused_rnn.GRU(3, 32, activation=F.elu, recompute=recompute)(example("GRU", 100))
        return sum(sizes)

    assert saved_bytes(True) < 0.3 * saved_bytes(False)


def test_an_activation_may_be_a_module_with_parameters():
    layer, input = build(fused_rnn, "GRU", activation=nn.PReLU(init=0.3)), example("GRU")
    state = random_state(layer, input)
    assert layer.state_dict()["activation.weight"] == 0.3
    expected = outcome(layer, input, state, call=lambda *given: by_hand(layer, *given, layer.activation))
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(outcome(twin, input, state), expected)


def test_a_subclass_keeps_an_attribute_of_that_name_to_itself():
    class WithHead(fused_rnn.GRU):
        def __init__(self):
            super().__init__(3, 5)
            self.activation = nn.ReLU()

    torch.manual_seed(1)
    layer, input = WithHead(), example("GRU")
    assert_same(layer(input), build(nn, "GRU")(input))


def test_int8_and_a_stream_s_rows_keep_the_activations():
    layer, input = build(fused_rnn, "GRU", **ACTIVATIONS), example("GRU")
    exact, usual = layer(input)[0], build(nn, "GRU")(input)[0]
    stream = fused_rnn.Stream(layer, 6, precision="int8")
    for output in (stream(input, rows=[5, 0, 1, 2]), fused_rnn.quantize(layer)(input)[0]):
        assert (output - exact).norm() < 0.02 * exact.norm() < 0.2 * (usual - exact).norm()
    assert not stream.state[:, 3:5].any()


def test_what_would_drop_an_activation_refuses():
    layer = build(fused_rnn, "LSTM", activation=torch.relu)
    for tool in (fused_rnn.revert, torch.jit.script):
        with pytest.raises((ValueError, RuntimeError), match="activation"):
            tool(layer)
    with pytest.raises(TypeError, match=r"such as torch\.relu"):
        fused_rnn.GRU(3, 5, activation="relu")
