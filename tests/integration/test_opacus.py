"""Private training, against Opacus's own recurrent layers and against a loop over the samples."""

import copy
import io

import pytest
import torch
from namesakes import HIDDEN, INPUTS, assert_same, build, each_cell, each_layer, floats
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

import fused_rnn
from fused_rnn._nn import private

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Secure RNG")
STEPS, BATCH = 5, 4
DOUBLE = {"dtype": torch.float64}


def losses(result, batch_first=False):
    """One for each sample. Every result counts."""
    output, *states = result if isinstance(result, tuple) else (result,)
    if isinstance(output, PackedSequence):
        output, batch_first = pad_packed_sequence(output)[0], False
    parts = floats([output.transpose(0, 1) if batch_first else output, states])
    return sum((part * (i + 1)).sin().movedim(-2, 0).flatten(1).sum(1) for i, part in enumerate(parts))


def by_opacus(module, compute, **options):
    wrapped = opacus.GradSampleModule(module, **options)
    torch.manual_seed(2)
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(module, "_activations", None):  # then the backward pass itself has them
            patch.setattr(private, "rerun_by_row", None)
        getattr(compute(wrapped), wrapped.loss_reduction)().backward()
    return [parameter.grad_sample for parameter in module.parameters() if parameter.requires_grad]


def by_loop(module, compute):
    torch.manual_seed(2)
    wanting = [parameter for parameter in module.parameters() if parameter.requires_grad]
    each = [torch.autograd.grad(loss, wanting, retain_graph=True) for loss in compute(module)]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]


def assert_per_sample(module, compute, **options):
    expected = by_loop(module, compute)
    assert_same(by_opacus(module, compute, **options), expected)


@each_layer
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_gradients_are_those_of_opacus_s_own_layers(name, batch_first, reduction):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": batch_first}
    ours, theirs = (
        build(fused_rnn, name, **options),
        getattr(opacus.layers, f"DP{name}")(INPUTS, HIDDEN, **options),
    )
    theirs.load_state_dict(ours.state_dict())
    input = torch.randn((BATCH, STEPS, INPUTS) if batch_first else (STEPS, BATCH, INPUTS))
    for module in (ours, theirs):
        by_opacus(
            module, lambda m: losses(m(input), batch_first), batch_first=batch_first, loss_reduction=reduction
        )
    for key, parameter in ours.named_parameters():
        assert_same(parameter.grad_sample, getattr(theirs, key).grad_sample)
        assert_same(parameter.grad, getattr(theirs, key).grad)


MARKS = torch.arange(STEPS * BATCH).view(STEPS, BATCH) % 3 == 1
RATES = {"num_layers": 2, "dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": 0.3}


@pytest.mark.parametrize(
    ("name", "options", "keywords"),
    [
        ("LSTM", {"proj_size": 2, "peephole": True, "layer_norm": True}, {"return_states": True}),
        ("LSTM", RATES, {"lengths": [5, 0, 2, 3]}),
        ("GRU", {"reset_after": False, "bidirectional": True, "recompute": True}, {"reset": MARKS}),
        ("GRU", {"activation": torch.relu, "bias": False}, {"mask": ~MARKS}),
    ],
)
def test_options(name, options, keywords):
    layer, input = build(fused_rnn, name, **options, **DOUBLE), torch.randn(STEPS, BATCH, INPUTS, **DOUBLE)
    assert_per_sample(layer, lambda m: losses(m(input, **keywords)), batch_first=False)


def test_packed_samples_keep_the_batch_s_order():
    layer = build(fused_rnn, "LSTM", bidirectional=True, **RATES, **DOUBLE)
    packed = pack_padded_sequence(
        torch.randn(STEPS, BATCH, INPUTS, **DOUBLE), [2, 5, 1, 3], enforce_sorted=False
    )
    state = tuple(torch.randn(2, 4, BATCH, HIDDEN, **DOUBLE))
    assert_per_sample(layer, lambda m: losses(m(packed, state)))


@each_cell
def test_a_cell_in_a_loop(name):
    def compute(cell):
        state = None
        for frame in input:
            state = cell(frame, state)
        return losses(state)

    input = torch.randn(STEPS, BATCH, INPUTS)
    assert_per_sample(build(fused_rnn, name), compute)


def test_frozen_and_tied_weights_and_a_loss_on_the_last_state_alone():
    layer, input = build(fused_rnn, "LSTM", num_layers=3, dropout=0.2), torch.randn(STEPS, BATCH, INPUTS)
    layer.weight_hh_l2 = layer.weight_hh_l1
    for key, parameter in layer.named_parameters():
        parameter.requires_grad_(not key.endswith("l0"))
    assert_per_sample(layer, lambda m: m(input)[1][1][-1].sum(1))


def test_rows_that_drop_out_of_a_cell_s_loop():
    def compute(cell):
        state, total = torch.zeros(BATCH, HIDDEN), 0
        for frame, alive in zip(input, [4, 4, 3, 1, 1], strict=True):
            state = cell(frame[:alive], state[:alive])
            total = total + nn.functional.pad(losses(state), (0, BATCH - alive))
        return total

    input = torch.randn(STEPS, BATCH, INPUTS)
    assert_per_sample(build(fused_rnn, "GRUCell"), compute)


def test_the_ordinary_gradients_stay_and_batches_accumulate():
    layer = build(fused_rnn, "LSTM", proj_size=2, num_layers=2)
    input, h, c = (
        torch.randn(n, BATCH, w, requires_grad=True) for n, w in [(STEPS, INPUTS), (2, 2), (2, HIDDEN)]
    )

    def compute(module):
        return losses(module(input, (h, c)))

    leaves, expected = [input, h, c, *layer.parameters()], by_loop(layer, compute)
    ordinary = torch.autograd.grad(2 * compute(layer).mean(), leaves)
    wrapped = opacus.GradSampleModule(layer)
    for _ in range(2):
        compute(wrapped).mean().backward()
    assert_same([leaf.grad for leaf in leaves], ordinary)
    assert_same([parameter.grad_sample for parameter in layer.parameters()], [[e, e] for e in expected])


def test_a_backward_pass_that_keeps_its_graph_runs_the_layer_again():
    """As one on a GPU does."""
    layer = build(fused_rnn, "LSTM", **RATES, **DOUBLE)
    packed = pack_padded_sequence(
        torch.randn(STEPS, BATCH, INPUTS, **DOUBLE), [2, 5, 1, 3], enforce_sorted=False
    )
    expected, wrapped = by_loop(layer, lambda m: losses(m(packed))), opacus.GradSampleModule(layer)
    torch.manual_seed(2)
    torch.autograd.grad(losses(wrapped(packed)).mean(), list(layer.parameters()), create_graph=True)
    assert_same([parameter.grad_sample for parameter in layer.parameters()], expected)


@pytest.mark.parametrize("hooks_are_on", [False, True])
def test_a_backward_pass_that_stops_in_the_stack_does_not_count(hooks_are_on):
    layer, input = build(fused_rnn, "GRU", num_layers=2, dropout=0.2), torch.randn(STEPS, BATCH, INPUTS)
    expected, wrapped = by_loop(layer, lambda m: losses(m(input))), opacus.GradSampleModule(layer)
    torch.manual_seed(2)
    loss = losses(wrapped(input)).mean()
    if not hooks_are_on:
        wrapped.disable_hooks()
    torch.autograd.grad(3 * loss, layer.weight_hh_l1, retain_graph=True)
    wrapped.enable_hooks()
    loss.backward()
    assert_same([parameter.grad_sample for parameter in layer.parameters()], expected)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, INPUTS), nn.Linear(HIDDEN, 2)
        self.rnn = nn.LSTM(INPUTS, HIDDEN, batch_first=True)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[1][0][-1])


def train(model, mode):
    """Two epochs with Poisson sampling, in batches so small that some are empty."""
    torch.manual_seed(3)
    data = TensorDataset(torch.randint(9, (8, STEPS)), torch.randint(2, (8,)))
    *parts, loader = opacus.PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        data_loader=DataLoader(data, 2),
        criterion=(criterion := nn.CrossEntropyLoss()),
        noise_multiplier=0.0,
        max_grad_norm=0.1,
        grad_sample_mode=mode,
    )
    wrapped, optimizer, criterion = (*parts, criterion)[:3]
    for tokens, labels in [batch for _ in range(2) for batch in loader]:
        if len(labels):  # DPLSTM takes no empty batch
            optimizer.zero_grad()
            criterion(wrapped(tokens), labels).backward()
            optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ghost"])
def test_a_converted_model_trains_as_opacus_s_fixed_one(mode):
    model = Classifier()
    before, fixed = copy.deepcopy(model.state_dict()), opacus.validators.ModuleValidator.fix(model)
    assert opacus.validators.ModuleValidator.is_valid(fused_rnn.convert(model))
    trained = train(model, mode)
    expected = train(fixed, "hooks")
    assert_same(trained, {key: expected[key] for key in trained})
    assert (trained["rnn.weight_hh_l0"] - before["rnn.weight_hh_l0"]).abs().max() > 1e-3


def test_a_parent_with_parameters_of_its_own():
    """Opacus runs all of such a module under vmap(grad)."""
    model, tokens = fused_rnn.convert(Classifier()), torch.randint(9, (BATCH, STEPS))
    model.unused = nn.Parameter(torch.ones(1))
    model.register_forward_hook(lambda module, _, result: result * module.unused)
    assert_per_sample(model, lambda m: m(tokens).sin().sum(1))


def test_an_empty_batch():
    layer = build(fused_rnn, "GRU")
    found = by_opacus(layer, lambda m: m(torch.zeros(STEPS, 0, INPUTS))[0], loss_reduction="sum")
    assert [sample.shape for sample in found] == [(0, *parameter.shape) for parameter in layer.parameters()]


def test_autocast():
    layer, input = build(fused_rnn, "GRU"), torch.randn(STEPS, BATCH, INPUTS)
    expected = by_loop(layer, lambda m: losses(m(input)))
    actual = by_opacus(layer, torch.autocast("cpu")(lambda m: losses(m(input.bfloat16()))))
    assert all((a - e).norm() < 0.03 * e.norm() for a, e in zip(actual, expected, strict=True))


def test_the_hooks_can_be_copied_paused_and_removed():
    layer, input, seen = build(fused_rnn, "GRU"), torch.randn(STEPS, BATCH, INPUTS), []
    expected = by_loop(layer, lambda m: losses(m(input)))
    wrapped = opacus.GradSampleModule(layer, loss_reduction="sum")
    twin = copy.deepcopy(wrapped)
    layer.register_forward_hook(lambda *arguments: seen.append(arguments))
    wrapped.disable_hooks()
    losses(wrapped(input)).sum().backward()
    assert len(seen) == 1 and layer.weight_hh_l0.grad_sample is None
    wrapped.enable_hooks()
    losses(wrapped(input)).sum().backward()
    assert_same([parameter.grad_sample for parameter in layer.parameters()], expected)

    plain = twin.to_standard_module()
    torch.save(plain, file := io.BytesIO())
    assert b"opacus." not in file.getvalue()
    losses(plain(input)).sum().backward()
    assert not hasattr(plain.weight_hh_l0, "grad_sample")


def test_what_has_no_per_sample_gradient_is_named():
    input = torch.randn(STEPS, BATCH, INPUTS)
    with pytest.raises(ValueError, match="Opacus needs batched input"):
        opacus.GradSampleModule(build(fused_rnn, "GRU"))(input[:, 0])
    with pytest.raises(ValueError, match=r"per-sample gradients of activation\.weight"):
        opacus.GradSampleModule(build(fused_rnn, "GRU", activation=nn.PReLU()))(input)
    with pytest.raises(ValueError, match=r"per-sample gradients of parametrizations\.weight_hh_l0"):
        opacus.GradSampleModule(parametrizations.weight_norm(build(fused_rnn, "GRU"), "weight_hh_l0"))(input)
