import pytest
import torch
from namesakes import (
    HIDDEN,
    Tagger,
    assert_same,
    build,
    each_cell,
    each_layer,
    example,
    loss_of,
    outcome,
    pair,
    random_state,
    taggers,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fused_rnn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def whole(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def test_inductor_compiles_once_for_all_lengths(allow_rnn, device):
    ours, theirs = (m.to(device) for m in taggers("LSTM", num_layers=2, bidirectional=True, batch_first=True))
    counter = CompileCounterWithBackend("inductor")
    compiled = whole(ours, backend=counter, dynamic=True)
    for steps in (7, 2, 8, 9, 40):
        input = example("LSTM", 4, steps, device=device, requires_grad=True)
        assert_same(outcome(ours, input, call=compiled), outcome(theirs, input))
    assert counter.frame_count == 1
    assert "fused_rnn.forward" in counter.graphs[0].code


@each_layer
@pytest.mark.parametrize("recompute", [False, True])
def test_fullgraph_compiles_once_for_all_lengths(allow_rnn, name, recompute):
    ours, theirs = pair(name, num_layers=2)
    ours.recompute = recompute
    counter = CompileCounterWithBackend("aot_eager")
    compiled = whole(ours, backend=counter)
    for steps in (6, 2, 8, 17):
        input = example(name, steps, requires_grad=True)
        torch._dynamo.mark_dynamic(input, 0)
        state = random_state(theirs, input)
        assert_same(outcome(ours, input, state, call=compiled), outcome(theirs, input, state))
    assert counter.frame_count == 1


@each_layer
def test_functional_needs_no_flag(name):
    ours, theirs = pair(name, bidirectional=True)
    function = getattr(fused_rnn.functional, name.lower())
    counter = CompileCounterWithBackend("aot_eager")
    compiled, weights = whole(function, backend=counter, dynamic=True), dict(ours.named_parameters())
    for steps in (7, 2, 16):
        input = example(name, steps, requires_grad=True)
        assert_same(outcome(ours, input, call=lambda x: compiled(x, weights)), outcome(theirs, input))
    assert counter.frame_count == 1


@each_cell
def test_cells_need_no_flag(name):
    ours, theirs = pair(name)
    input = example(name, requires_grad=True)
    state = random_state(theirs, input)
    assert_same(outcome(ours, input, state, call=whole(ours)), outcome(theirs, input, state))
    assert_same(outcome(ours, input[0], call=whole(ours)), outcome(theirs, input[0]))


@each_layer
def test_default_settings_break_the_graph_and_are_right(name):
    ours, theirs = taggers(name, num_layers=2, batch_first=True)
    compiled = torch.compile(ours, backend="inductor" if name == "GRU" else "aot_eager")
    input = example(name, requires_grad=True)
    assert_same(outcome(ours, input, call=compiled), outcome(theirs, input))
    assert not torch._dynamo.config.allow_rnn


def test_after_the_graph_break_the_layer_runs_eagerly():
    counter = CompileCounterWithBackend("eager")
    for name in ("LSTM", "GRU", "RNN"):
        (ours, theirs), input = pair(name, batch_first=True), example(name)
        assert_same(outcome(ours, input, call=torch.compile(ours, backend=counter)), outcome(theirs, input))
    assert counter.frame_count == 0


def test_every_option_at_once(allow_rnn):
    options = {"peephole": True, "layer_norm": True, "recurrent_dropout": 0.2, "zoneout": 0.3, "dropout": 0.1}
    layer = build(fused_rnn, "LSTM", num_layers=2, bidirectional=True, proj_size=2, **options)
    input = example("LSTM", requires_grad=True)
    keywords = {"lengths": [6, 0, 3, 5], "reset": (torch.rand(6, 4) < 0.3).float(), "return_states": True}
    assert_same(outcome(layer, input, call=whole(layer), **keywords), outcome(layer, input, **keywords))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_packed_input(fullgraph):
    ours, theirs = pair("GRU", bidirectional=True)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    with torch._dynamo.config.patch(allow_rnn=fullgraph):
        for lengths in ([2, 6, 1, 3], [5, 5, 4, 1]):
            packed = pack_padded_sequence(example("GRU"), lengths, enforce_sorted=False)
            assert_same(outcome(ours, packed, call=compiled), outcome(theirs, packed))


def test_packing_inside_the_compiled_function():
    def run(layer, input):
        output, state = layer(pack_padded_sequence(input, [2, 6, 1, 3], enforce_sorted=False))
        return pad_packed_sequence(output)[0], state

    ours, theirs = pair("LSTM")
    compiled, input = torch.compile(run, backend="aot_eager"), example("LSTM")
    actual = outcome(ours, input, call=lambda x: compiled(ours, x))
    assert_same(actual, outcome(theirs, input, call=lambda x: run(theirs, x)))


def test_weights_are_read_on_every_compiled_call(allow_rnn):
    ours, theirs = (parametrizations.weight_norm(layer, "weight_hh_l0") for layer in pair("GRU"))
    compiled, input = whole(ours), example("GRU")
    for _ in range(2):
        assert_same(outcome(ours, input, call=compiled), outcome(theirs, input))
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.data.mul_(1.5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(allow_rnn, mode):
    ours, theirs = taggers("LSTM")
    input = example("LSTM")
    with mode():
        assert_same(whole(ours)(input), theirs(input))


def test_autocast(allow_rnn):
    model, input = Tagger(fused_rnn, "LSTM"), example("LSTM")
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = outcome(model, input, call=whole(model)), outcome(model, input)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    torch.testing.assert_close(actual[1], expected[1], rtol=2**-8, atol=0)  # one rounding to bfloat16


def test_func_grad_inside_the_compiled_function():
    ours, theirs = pair("GRU")
    input, weights = example("GRU", steps=3), ours.state_dict()
    gradient = torch.func.grad(lambda w: loss_of(fused_rnn.functional.gru(input, w)))
    assert_same(tuple(whole(gradient)(dict(weights)).values()), outcome(theirs, input)[1])


def test_a_wrong_shape_is_refused_while_compiling(allow_rnn):
    layer = build(fused_rnn, "GRU")
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        whole(layer)(example("GRU"), torch.zeros(1, 3, HIDDEN))
