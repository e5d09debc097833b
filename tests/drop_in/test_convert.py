import copy

import pytest
import torch
from namesakes import (
    OpLog,
    Tagger,
    assert_identical,
    assert_same,
    build,
    each_class,
    example,
    loss_of,
    outcome,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_rnn


def is_fused(model, input):
    with OpLog() as log:
        model(input)
    return bool(log.arguments_of("fused_rnn::forward"))


@each_class
@pytest.mark.parametrize("bias", [True, False])
def test_a_bare_layer_there_and_back(name, bias):
    layer, input = build(nn, name, bias=bias), example(name)
    attributes, expected = set(vars(layer)), outcome(layer, input)

    assert fused_rnn.convert(layer) is layer
    assert type(layer) is getattr(fused_rnn, name)
    assert set(vars(layer)) == set(vars(build(fused_rnn, name, bias=bias)))
    assert is_fused(layer, input)
    assert_same(outcome(layer, input), expected)

    assert fused_rnn.revert(layer) is layer
    assert type(layer) is getattr(nn, name)
    assert set(vars(layer)) == attributes
    assert_identical(outcome(layer, input), expected)


def test_a_live_optimizer_goes_on():
    models = [Tagger(nn, "LSTM", num_layers=2, bidirectional=True, proj_size=2) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9) for model in models]
    for swap in (fused_rnn.convert, fused_rnn.revert, fused_rnn.convert):
        input = example("LSTM")
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(model(input)).backward()
            optimizer.step()
        swap(models[0])
    assert_same(models[0].state_dict(), models[1].state_dict())


def test_ties_hooks_and_modes_are_kept():
    shared, other = nn.GRU(3, 5, 2, dropout=0.5), nn.GRU(3, 5)
    other.weight_hh_l0 = shared.weight_hh_l0
    model = nn.ModuleDict({"first": shared, "again": nn.Sequential(shared), "other": other})
    shared.eval()
    shared.register_forward_hook(lambda module, arguments, result: 2 * result[0])
    prune.l1_unstructured(other, "weight_ih_l0", 0.5)
    input, parameters = example("GRU"), list(model.parameters())
    expected = shared(input), other(input)

    for swap, library in ((fused_rnn.convert, fused_rnn), (fused_rnn.revert, nn)):
        swap(model)
        assert model["first"] is model["again"][0]
        assert type(model["first"]) is type(model["other"]) is library.GRU
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert (model["first"].training, model["other"].training) == (False, True)
        assert_same((model["first"](input), model["other"](input)), expected)


def test_parametrizations_are_kept_and_copies_are_untouched():
    layer, input = parametrizations.weight_norm(build(nn, "LSTM"), "weight_hh_l0"), example("LSTM")
    twin, expected = copy.deepcopy(layer), outcome(layer, input)

    fused_rnn.convert(layer)
    assert is_fused(layer, input)
    assert not is_fused(twin, input)
    assert_same(outcome(copy.deepcopy(layer), input), expected)
    assert_identical(outcome(fused_rnn.revert(layer), input), expected)

    parametrize.remove_parametrizations(fused_rnn.convert(layer), "weight_hh_l0")
    assert type(layer) is fused_rnn.LSTM
    assert_same(layer(input), twin(input))


def test_subclasses_are_left_alone():
    class Theirs(nn.LSTM):
        pass

    class Ours(fused_rnn.LSTM):
        pass

    model = nn.ModuleList([Theirs(3, 5), Ours(3, 5)])
    for swap in (fused_rnn.convert, fused_rnn.revert):
        assert [type(module) for module in swap(model)] == [Theirs, Ours]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("LSTM", "peephole", True),
        ("GRU", "reset_after", False),
        ("GRUCell", "layer_norm", True),
        ("RNN", "zoneout", 0.1),
        ("RNN", "recurrent_dropout", 0.1),
        ("LSTM", "recompute", True),
    ],
)
def test_revert_refuses_an_option_and_changes_nothing(name, option, value):
    model = nn.ModuleDict({"plain": fused_rnn.GRU(3, 5), "odd": build(fused_rnn, name, **{option: value})})
    with pytest.raises(ValueError, match=f"cannot revert odd: torch.nn.{name} lacks {option}={value}"):
        fused_rnn.revert(model)
    assert type(model["plain"]) is fused_rnn.GRU


@pytest.mark.parametrize(("name", "value"), [("layer_norm", nn.LayerNorm(3)), ("zoneout", 0.3)])
def test_convert_overwrites_no_attribute(name, value):
    model = nn.Sequential(nn.GRU(3, 3), nn.LSTM(3, 3))
    setattr(model[1], name, value)
    with pytest.raises(ValueError, match=f"cannot convert 1: its attribute {name}"):
        fused_rnn.convert(model)
    assert [type(layer) for layer in model] == [nn.GRU, nn.LSTM]
    assert getattr(model[1], name) is value


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got list"):
        fused_rnn.convert([nn.GRU(3, 5)])


@pytest.mark.filterwarnings("ignore")  # torch.ao's deprecation
def test_quantize_dynamic_after_revert():
    def quantized(model):
        return torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})

    ours, theirs, input = Tagger(fused_rnn, "LSTM"), Tagger(nn, "LSTM"), example("LSTM")
    assert type(quantized(ours).rnn) is fused_rnn.LSTM  # it skips every subclass
    reverted = quantized(fused_rnn.revert(ours))
    assert type(reverted.rnn) is torch.ao.nn.quantized.dynamic.LSTM
    assert_identical(reverted(input), quantized(theirs)(input))
