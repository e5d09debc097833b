"""jit.trace, jit.script and fx."""

import copy
import io

import pytest
import torch
from namesakes import (
    Tagger,
    assert_same,
    build,
    each_cell,
    each_layer,
    example,
    floats,
    outcome,
    pair,
    random_state,
    taggers,
)
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fused_rnn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
STACK = {"num_layers": 2, "bidirectional": True, "batch_first": True}


def reloaded(module):
    assert "fused_rnn::" not in str(module.inlined_graph)
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


@each_layer
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_trace_runs_at_other_shapes(name):
    ours, theirs = taggers(name, **STACK)
    traced = reloaded(torch.jit.trace(ours, example(name)))
    input = example(name, 3, 9)
    assert_same(outcome(traced, input), outcome(theirs, input))


@each_cell
@pytest.mark.parametrize("capture", ["trace", "script"])
def test_cells(name, capture):
    ours, theirs = pair(name)
    arguments = example(name), random_state(theirs, example(name))
    captured = reloaded(torch.jit.trace(ours, arguments) if capture == "trace" else torch.jit.script(ours))
    input = example(name, batch=7)
    state = random_state(theirs, input)
    assert_same(outcome(captured, input, state), outcome(theirs, input, state))


@pytest.mark.parametrize(
    ("name", "options"), [("LSTM", {"proj_size": 2, **STACK}), ("GRU", STACK), ("RNN", {"bias": False})]
)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_trace_with_lengths_runs_at_other_shapes(name, options, has_state):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = build(fused_rnn, name, **options)

        def forward(self, input, lengths, state=None):
            return self.rnn(input, state, lengths=lengths)

    def arguments(steps, lengths):
        input, lengths = example(name, steps, len(lengths)), torch.tensor(lengths)
        padding = torch.arange(steps).unsqueeze(1) >= lengths
        axis = int(model.rnn.batch_first)
        state = [random_state(model.rnn, input.transpose(0, axis))] if has_state else []
        input = input.masked_fill(padding.unsqueeze(2), torch.nan).transpose(0, axis)
        for leaf in floats([input, state]):
            leaf.requires_grad_()
        return input, lengths, *state

    model = Model()
    traced = reloaded(torch.jit.trace(model, arguments(6, [2, 6, 3])))
    for steps, lengths in [(9, [4, 0, 9, 1, 4]), (8, [3, 5]), (1, [1]), (2, [0, 0])]:
        given = arguments(steps, lengths)
        assert_same(outcome(traced, *given), outcome(model, *given))


def test_trace_with_a_mask_serves_any_shape():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = build(fused_rnn, "LSTM", bidirectional=True)

        def forward(self, input, mask):
            return self.layer(input, mask=mask)

    def arguments(steps, batch):
        return example("LSTM", steps, batch).requires_grad_(), torch.rand(steps, batch) < 0.6

    model = Model()
    traced = reloaded(torch.jit.trace(model, arguments(6, 3)))
    for given in (arguments(9, 5), arguments(1, 4)):
        assert_same(outcome(traced, *given), outcome(model, *given))


def test_trace_with_options_holds_the_example_length_and_says_so():
    model = Tagger(fused_rnn, "LSTM", peephole=True, layer_norm=True)
    traced, input = reloaded(torch.jit.trace(model, example("LSTM"))), example("LSTM", batch=2)
    assert_same(traced(input), model(input))
    with pytest.raises(RuntimeError, match="Expected 6 elements"):
        traced(example("LSTM", steps=7))


def test_trace_with_a_projection_and_a_parametrization():
    ours, theirs = taggers("LSTM", proj_size=2)
    for model in (ours, theirs):
        parametrizations.weight_norm(model.rnn, "weight_hh_l0")
    traced, input = torch.jit.trace(ours.to(torch.float32), example("LSTM")), example("LSTM", 9)
    assert_same(traced(input), theirs(input))


@each_layer
def test_script_of_a_parent_leaves_the_eager_model_as_it_was(name):
    ours, theirs = taggers(name, dropout=0.5, **STACK)
    layer = ours.rnn
    scripted = reloaded(torch.jit.script(ours))
    assert ours.rnn is layer
    assert type(layer) is getattr(fused_rnn, name)
    for input in (example(name), example(name)[0]):
        expected = outcome(theirs, input)
        assert_same(outcome(scripted, input), expected)
        assert_same(outcome(copy.deepcopy(ours), input), expected)


def test_script_with_states_and_packing():
    class Encoder(nn.Module):
        def __init__(self, library):
            super().__init__()
            self.lstm = build(library, "LSTM", proj_size=3)
            self.gru = build(library, "GRU")

        def forward(self, input: Tensor, lengths: Tensor):
            _, state = self.lstm(input)
            packed, state = self.lstm(pack_padded_sequence(input, lengths, enforce_sorted=False), state)
            packed, h = self.gru(packed, state[1])
            return pad_packed_sequence(packed)[0], h

    arguments = example("LSTM"), torch.tensor([2, 6, 1, 3])
    scripted = reloaded(torch.jit.script(Encoder(fused_rnn)))
    assert_same(outcome(scripted, *arguments), outcome(Encoder(nn), *arguments))


def test_script_refuses_options_that_torch_lacks():
    with pytest.raises(RuntimeError, match="GRU with reset_after"):
        torch.jit.script(Tagger(fused_rnn, "GRU", reset_after=False))
    with pytest.raises(RuntimeError, match="LSTMCell with peephole"):
        torch.jit.script(build(fused_rnn, "LSTMCell", peephole=True))


def test_a_traced_bare_layer_inside_a_scripted_parent():
    ours, theirs = taggers("LSTM")
    input = example("LSTM")
    ours.rnn = torch.jit.trace(ours.rnn, input)
    assert_same(ours(input), theirs(input))
    assert_same(torch.jit.script(ours)(input), theirs(input))


def test_a_script_module_never_drops_an_option():
    class Parent(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.rnn = build(fused_rnn, "GRU", reset_after=False)

        @torch.jit.script_method
        def forward(self, input):
            return self.rnn(input)

    with pytest.raises(torch.jit.Error, match="lack this layer's options"):
        Parent()(example("GRU"))


def test_script_keeps_a_subclass_forward():
    class Doubles(fused_rnn.GRU):
        def forward(self, input: Tensor):
            return 2 * input, input

    model, input = Tagger(fused_rnn, "GRU"), torch.randn(6, 4, 5)
    model.rnn = Doubles(5, 5)
    assert_same(torch.jit.script(model)(input), model(input))


@each_layer
def test_fx_keeps_the_layer_as_a_leaf_and_runs_hooks_once(name):
    ours, theirs = taggers(name)
    calls = []
    ours.rnn.register_forward_hook(lambda *_: calls.append(None))
    traced, input = torch.fx.symbolic_trace(ours), example(name)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["rnn", "head"]
    assert_same(outcome(traced, input), outcome(theirs, input))
    assert len(calls) == 1


def test_fx_takes_keywords_and_cells():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.cell = build(fused_rnn, "GRU"), build(fused_rnn, "GRUCell")

        def forward(self, input, lengths):
            return self.cell(input[0], self.rnn(input=input, lengths=lengths)[1][0])

    model, arguments = Model(), (example("GRU"), torch.tensor([2, 6, 0, 3]))
    assert_same(torch.fx.symbolic_trace(model)(*arguments), model(*arguments))
