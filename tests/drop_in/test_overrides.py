"""What a module says, by assignment or in a subclass, is obeyed as torch.nn obeys it, or refused."""

import pytest
import torch
from namesakes import (
    CELLS,
    HIDDEN,
    INPUTS,
    assert_same,
    build,
    each_class,
    each_layer,
    example,
    outcome,
    pair,
    random_state,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import fused_rnn


def subclasses(name, members, **options):
    """Ours and torch.nn's, with the same weights. `members(base)` gives the subclass's own."""

    def make(base):
        torch.manual_seed(1)
        return type("Custom", (base,), members(base))(INPUTS, HIDDEN, **options)

    return make(getattr(fused_rnn, name)), make(getattr(nn, name))


@each_class
def test_a_weight_given_by_a_property(name, device):
    weight = "weight_hh" if name in CELLS else "weight_hh_l0"

    def masked(module):
        if weight not in module._parameters:
            raise AttributeError(weight)
        return module._parameters[weight].tril()

    ours, theirs = subclasses(name, lambda _: {weight: property(masked)}, device=device)
    input = example(name, device=device)
    state = random_state(theirs, input)
    assert_same(outcome(ours, input, state), outcome(theirs, input, state))


@each_class
def test_an_attribute_that_shadows_a_parameter(name):
    ours, theirs = pair(name)
    weight, input = "weight_ih" if name in CELLS else "weight_ih_l0", example(name)
    for module in (ours, theirs):
        module.__dict__[weight] = getattr(module, weight) * 2
    assert_same(ours(input), theirs(input))


@each_layer
@pytest.mark.parametrize(
    "attribute, value", [("num_layers", 1), ("bidirectional", False), ("bias", False), ("batch_first", True)]
)
def test_a_setting_assigned_later(name, attribute, value):
    """The truth is a layer that was built so, on the same weights."""
    settings = {"num_layers": 2 if attribute == "num_layers" else 1, "bidirectional": True}
    ours, theirs = build(fused_rnn, name, **settings), build(nn, name, **settings | {attribute: value})
    theirs.load_state_dict(ours.state_dict(), strict=False)
    input = example(name)
    ours(input)
    setattr(ours, attribute, value)
    assert_same(ours(input), theirs(input))


@each_layer
@pytest.mark.parametrize(
    "attribute, value, missing",
    [("num_layers", 2, "weight_ih_l1"), ("bidirectional", True, "_reverse"), ("bias", True, "bias_ih_l0")],
)
def test_a_setting_without_its_weights_names_them(name, attribute, value, missing):
    layer = build(fused_rnn, name, bias=False)
    setattr(layer, attribute, value)
    with pytest.raises(AttributeError, match=missing):
        layer(example(name))


@pytest.mark.parametrize("option", ["peephole", "layer_norm"])
def test_an_option_with_weights_cannot_be_assigned(option):
    with pytest.raises(ValueError, match=f"{option} is fixed at construction"):
        setattr(build(fused_rnn, "LSTM"), option, True)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_a_rate_assigned_later_acts_without_autograd_too(option):
    late, built = (
        build(fused_rnn, "GRU", num_layers=2),
        build(fused_rnn, "GRU", num_layers=2, **{option: 0.5}),
    )
    input = example("GRU")
    plain = late(input)[0]
    setattr(late, option, 0.5)
    expected, _ = outcome(built, input)
    torch.manual_seed(2)
    with torch.no_grad():
        assert_same(list(late(input)), expected)
    assert not torch.allclose(expected[0], plain)


@each_layer
@pytest.mark.parametrize("in_place", [False, True])
def test_edited_flat_weights_hold_until_a_weight_is_replaced(name, in_place):
    ours, theirs = pair(name)
    input = example(name)
    for module in (ours, theirs):
        if not in_place:
            module._flat_weights = list(module._flat_weights)
        module._flat_weights[1] = module.weight_hh_l0.tril()
    assert_same(outcome(ours, input), outcome(theirs, input))
    for module in (ours, theirs):
        module.weight_ih_l0 = nn.Parameter(module.weight_ih_l0 * 2)
    assert_same(outcome(ours, input), outcome(theirs, input))


@each_layer
@pytest.mark.parametrize("kind", ["padded", "packed", "unbatched"])
def test_an_overridden_permute_hidden(name, kind):
    def members(base):
        return {"permute_hidden": lambda *given: tree_map(torch.sin, base.permute_hidden(*given))}

    ours, theirs = subclasses(name, members)
    input = example(name)[:, 0] if kind == "unbatched" else example(name)
    if kind == "packed":
        input = pack_padded_sequence(input, [2, 6, 3, 5], enforce_sorted=False)
    state = random_state(theirs, input)
    assert_same(outcome(ours, input, state), outcome(theirs, input, state))


@each_layer
def test_an_overridden_check(name):
    def check_input(*_):
        raise ValueError("the subclass's own check")

    for module in subclasses(name, lambda _: {"check_input": check_input}):
        with pytest.raises(ValueError, match="own check"):
            module(example(name))


@each_class
def test_a_stream_refuses_what_it_would_drop(name):
    own_forward, _ = subclasses(name, lambda base: {"forward": lambda *given: base.forward(*given)})
    hooked, prehooked = pair(name)
    hooked.register_forward_hook(lambda *_: None)
    prehooked.register_forward_pre_hook(lambda *_: None)
    for module, cause in [(own_forward, "own forward"), (hooked, "forward hook"), (prehooked, "pre-hook")]:
        with pytest.raises(ValueError, match=cause):
            fused_rnn.Stream(module)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.stream = fused_rnn.Stream(nn.GRU(INPUTS, HIDDEN))

    def forward(self, frame):
        return self.stream(frame)


RECORDERS = {
    "trace": lambda model, frame: torch.jit.trace(model, frame, check_trace=False),
    "export": lambda model, frame: torch.export.export(model, (frame,)),
    "make_fx": lambda model, frame: make_fx(model)(frame),
    "vmap": lambda model, frame: torch.vmap(model)(frame[None]),
    "grad": lambda model, frame: torch.func.grad(lambda frame: model(frame).sum())(frame),
}


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
def test_a_stream_cannot_be_recorded(recorder):
    model = Streaming()
    with pytest.raises(RuntimeError, match="Stream keeps its state"):
        RECORDERS[recorder](model, torch.randn(1, INPUTS))
    assert not model.stream.state.any()
