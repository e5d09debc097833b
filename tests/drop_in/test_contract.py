"""With default options each class is its torch.nn namesake."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from namesakes import (
    HIDDEN,
    INPUTS,
    OpLog,
    assert_identical,
    assert_same,
    build,
    each_cell,
    each_class,
    each_layer,
    example,
    floats,
    loss_of,
    outcome,
    pair,
    random_state,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map, tree_structure

import fused_rnn

POSITIONAL = [
    ("LSTM", (3, 5, 2, False, True, 0.5, True, 2)),
    ("LSTM", (3, 5)),
    ("GRU", (3, 5, 2, True, True, 0.5, True)),
    ("RNN", (3, 5, 2, "relu", False, True, 0.5, True)),
    ("LSTMCell", (3, 5, False, "cpu", torch.float64)),
    ("GRUCell", (3, 5)),
    ("RNNCell", (3, 5, True, "relu")),
]


@pytest.mark.parametrize(("name", "arguments"), POSITIONAL)
def test_construction(name, arguments):
    def construct(library):
        torch.manual_seed(0)
        return getattr(library, name)(*arguments), torch.rand(1)

    (ours, our_next_draw), (theirs, their_next_draw) = construct(fused_rnn), construct(nn)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert our_next_draw == their_next_draw
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_identical(list(ours.parameters()), list(theirs.parameters()))
    public = {key: value for key, value in vars(theirs).items() if not key.startswith("_")}
    assert {key: getattr(ours, key) for key in public} == public
    if isinstance(theirs, nn.RNNBase):
        assert_identical(ours.all_weights, theirs.all_weights)
        assert list(map(id, ours._flat_weights)) == list(map(id, ours.parameters()))


def test_the_package_shows_only_its_interface():
    assert {name for name in vars(fused_rnn) if not name.startswith("_")} == set(fused_rnn.__all__)
    assert "device" in inspect.signature(fused_rnn.LSTM).parameters  # what skip_init looks for


def test_a_subclass_initialises_every_parameter_once():
    class Counts(fused_rnn.LSTM):
        def reset_parameters(self):
            seen.append([name for name, _ in self.named_parameters()])

    seen = []
    layer = Counts(3, 5, peephole=True)
    assert seen == [list(layer.state_dict())]


@pytest.mark.parametrize("name", ["LSTM", "LSTMCell"])
def test_parameters_that_a_subclass_does_not_initialise_start_neutral(name):
    class Skips(getattr(fused_rnn, name)):
        def reset_parameters(self):
            pass

    added = list(Skips(3, 5, peephole=True, layer_norm=True).parameters())[4:]
    assert [parameter.unique().tolist() for parameter in added] == [[0], [1], [1], [1], [0]]


@each_class
def test_a_subclass_may_add_a_layer_norm_of_its_own(name):
    def subclass_of(library):
        class Normed(getattr(library, name)):
            def __init__(self):
                super().__init__(INPUTS, HIDDEN)
                self.layer_norm = nn.LayerNorm(INPUTS)

            def forward(self, input):
                return super().forward(self.layer_norm(input))

        torch.manual_seed(0)
        return Normed()

    ours, theirs, input = subclass_of(fused_rnn), subclass_of(nn), example(name)
    assert repr(ours) == repr(theirs)
    assert_same(outcome(ours, input), outcome(theirs, input))


@each_layer
@pytest.mark.parametrize("form", ["time-major", "batch_first", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("given_state", [False, True])
def test_results_have_the_same_values_structure_and_strides(name, form, given_state):
    options = {"num_layers": 3, "bidirectional": True, "dropout": 0.4, "batch_first": form != "time-major"}
    (ours, theirs), input = pair(name, **options, dtype=torch.float64), example(name, dtype=torch.float64)
    if form == "unbatched":
        input = input[0]
    if form.endswith("sorted"):
        lengths = [6, 3, 3, 1] if form == "sorted" else [3, 6, 1, 3]
        input = pack_padded_sequence(input, lengths, enforce_sorted=form == "sorted")
    state = random_state(theirs, input) if given_state else None
    assert_same(outcome(ours, input, state), outcome(theirs, input, state))  # dropout's masks too
    actual, expected = ours.eval()(input=input, hx=state), theirs.eval()(input, state)
    assert tree_structure(actual) == tree_structure(expected)
    assert [t.stride() for t in floats(actual)] == [t.stride() for t in floats(expected)]
    assert_same(actual, expected)


@each_cell
@pytest.mark.parametrize("batched", [False, True])
def test_cells(name, batched):
    (ours, theirs), input = pair(name), example(name)
    input = (input if batched else input[0]).requires_grad_()
    state = tree_map(torch.Tensor.requires_grad_, random_state(theirs, input))
    assert type(ours(input)) is type(theirs(input))
    assert_same(outcome(ours, input), outcome(theirs, input))
    assert_same(outcome(ours, input, state), outcome(theirs, input, state))


@each_cell
@pytest.mark.parametrize(("inputs", "hidden"), [(3, 0), (0, 5)])
def test_cells_without_inputs_or_units(name, inputs, hidden):
    ours, theirs = (getattr(library, name)(inputs, hidden) for library in (fused_rnn, nn))
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(4, inputs)
    state = random_state(theirs, input)
    assert_same(outcome(ours, input, state), outcome(theirs, input, state))


def test_an_lstm_takes_its_state_as_a_list():
    (ours, theirs), input = pair("LSTM"), example("LSTM")
    state = list(random_state(theirs, input))
    assert_same(ours(input, state), theirs(input, state))


def test_attributes_may_be_changed_later():
    modules, input = pair("GRU", num_layers=2), example("GRU")
    for module in modules:
        module.dropout, module.batch_first = 0.5, True
    assert_same(*(outcome(module, input) for module in modules))


def strided(tensor):
    """The same values, with the axes in the opposite order and gaps between the elements."""
    axes = list(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(axes)] * 2, -1)[..., 1].permute(axes)


@each_class
def test_any_strides(name, device):
    (ours, theirs), input = pair(name, device=device), example(name, device=device)
    for parameter in ours.parameters():
        parameter.data = strided(parameter.data)
    state = random_state(theirs, input)
    for layout in (strided, lambda tensor: tensor[..., :1, :1].expand_as(tensor)):
        arguments = tree_map(lambda tensor, layout=layout: layout(tensor).requires_grad_(), (input, state))
        gradients = []
        for module in (ours, theirs):
            dense = tree_map(torch.Tensor.contiguous, arguments)
            results = floats(module(*(arguments if module is ours else dense)))
            incoming = [layout(result.detach().cos()) for result in results]
            gradients.append(
                torch.autograd.grad(results, [*floats(arguments), *module.parameters()], incoming)
            )
        assert_same(*gradients)


@each_class
def test_batch_zero(name, device):
    (ours, theirs), input = pair(name, device=device), example(name, batch=0, device=device)
    assert_identical(outcome(ours, input.requires_grad_()), outcome(theirs, input))


@each_class
@pytest.mark.parametrize("form", ["plain", "batch_first", "unbatched"])
def test_results_may_be_edited_or_detached_before_backward(name, form):
    layer, input = build(fused_rnn, name), example(name)
    layer.batch_first = form == "batch_first"
    input = input[0] if form == "unbatched" else input
    expected = torch.autograd.grad(sum((3 * part).sum() for part in floats(layer(input))), layer.parameters())
    results = floats(layer(input))
    loss = sum(part.mul_(3).sum() for part in results)
    for part in results:
        part.detach_().zero_()
    assert_identical(torch.autograd.grad(loss, layer.parameters()), expected)


@each_class
def test_repeated_calls_and_backward_passes_give_the_same_bits(name, device):
    layer, input = build(fused_rnn, name, device=device), example(name, 50, 33, device=device)
    loss = loss_of(layer(input))
    first, second = (torch.autograd.grad(loss, layer.parameters(), retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    assert_identical(outcome(layer, input), (floats(layer(input)), first))


@pytest.mark.parametrize("part", [0, 1, 2], ids=["output", "h_n", "c_n"])
def test_a_loss_on_one_result_in_eval_mode(part, device):
    ours, theirs = pair("LSTM", num_layers=2, bidirectional=True, device=device)
    input = example("LSTM", device=device)
    actual = outcome(ours.eval(), input, call=lambda x: floats(ours(x))[part])
    assert_same(actual, outcome(theirs, input, call=lambda x: floats(theirs(x))[part]))


def computed_gradients(loss, inputs):
    with OpLog() as log:
        gradients = torch.autograd.grad(loss, inputs)
    (arguments,) = log.arguments_of("fused_rnn::backward")
    return gradients, arguments[-1]


def test_frozen_weights_get_no_gradient_computed():
    (ours, theirs), input = pair("GRU"), example("GRU")
    for module in (ours, theirs):
        module.requires_grad_(False).bias_hh_l0.requires_grad_()
    gradients, needs = computed_gradients(loss_of(ours(input)), ours.bias_hh_l0)
    assert needs == [0, 0, 0, 0, 0, 0, 1]
    assert_same(gradients, outcome(theirs, input)[1])


def test_gradients_that_autograd_grad_does_not_ask_for_are_not_computed():
    ours, theirs = fused_rnn.GRU(64, 64, dtype=torch.float64), nn.GRU(64, 64, dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    input = torch.randn(50, 16, 64, dtype=torch.float64, requires_grad=True)
    _, expected = outcome(theirs, input)
    gradients, needs = computed_gradients(loss_of(ours(input)), input)
    assert needs == [1, 0, 0, 0, 0, 0, 0]
    assert_same(gradients, expected[:1])
    assert_same(outcome(ours, input)[1], expected)
    loss_of(ours(input)).backward(inputs=[ours.weight_hh_l0])
    assert_same(ours.weight_hh_l0.grad, expected[2])


def test_an_edited_weight_is_caught_by_backward():
    layer = build(fused_rnn, "GRU")
    loss = loss_of(layer(example("GRU")))
    with torch.no_grad():
        layer.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_class
def test_a_nan_stays_in_its_row(name, device):
    layer, input = build(fused_rnn, name, device=device), example(name, device=device)
    clean = floats(layer(input))[0]
    input[..., 1, 0] = torch.nan
    output = floats(layer(input))[0]
    assert output[..., 1, :].isnan().all()
    assert_identical(output[..., [0, 2, 3], :], clean[..., [0, 2, 3], :])


@each_class
def test_saturation_gives_no_nan(name, device):
    ours, theirs = pair(name, device=device)
    input = example(name, device=device)
    assert_same(ours(1e30 * input), theirs(1e30 * input))
    for module in (ours, theirs):
        bias = list(module.parameters())[2].data
        bias.copy_(bias.sign() * torch.inf)
    assert_same(outcome(ours, input), outcome(theirs, input))


@each_class
def test_tiny_inputs_keep_their_relative_accuracy(name, device):
    (ours, theirs), input = pair(name, bias=False, device=device), 1e-6 * example(name, device=device)
    actual, expected = floats(ours(input))[0], floats(theirs.double()(input.double()))[0]
    assert (actual - expected).norm() < 1e-6 * expected.norm()


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_class
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies(name, duplicate):
    options = {"layer_norm": True} if name[0] != "R" else {}
    layer, input = build(fused_rnn, name, **options), example(name)
    expected = outcome(layer, input)
    twin = duplicate(layer)
    for parameter in layer.parameters():
        parameter.data.zero_()
    assert type(twin) is type(layer)
    assert_identical(outcome(twin, input), expected)


def test_flatten_parameters_moves_nothing(device):
    layer = build(fused_rnn, "LSTM", device=device)
    before = [parameter.data_ptr() for parameter in layer.parameters()]
    layer.flatten_parameters()
    assert [parameter.data_ptr() for parameter in layer.parameters()] == before


@each_class
def test_inference_mode(name):
    (ours, theirs), input = pair(name), example(name)
    with torch.inference_mode():
        assert_same(ours(input), theirs(input))
