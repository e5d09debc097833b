"""quantize and Stream(precision="int8"): against float64, torch's own int8, and the stored format."""

import copy
import io
import pickle
import random
import warnings

import hostile
import pytest
import torch
from accuracy import assert_same_bits, exact_results
from hostile import relative_error
from problems import ALL_OPTIONS, CELLS, FEATURES, Problem, Trial, each_cell_with, possible
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import fused_rnn
from fused_rnn import GRU, LSTM, Stream, quantize
from fused_rnn._native import force_plan, instruction_sets

PLANS = [{"row_teams": 1}, {"unit_slices": 3}, {"direction_teams": 2, "row_teams": 2, "block_rows": 2}]


def quantized(model):
    return quantize(copy.deepcopy(model))


def quantized_results(problem, **plan):
    trial = Trial(problem)
    leaves, layer = trial.leaves, trial.layer
    layer.load_state_dict({name: leaves[name] for name in trial.weight_names})
    input, state = leaves["input"], (leaves["h0"], leaves["c0"]) if "c0" in leaves else leaves.get("h0")
    if "packed" in problem:
        input = pack_padded_sequence(input, trial.lengths, layer.batch_first, enforce_sorted=False)
    with force_plan(**plan):
        quantize(layer)
        torch.manual_seed(problem.seed)  # for the masks
        output, *states = layer(input, state, **trial.keywords)
    return [output.data if isinstance(output, PackedSequence) else output, *tree_leaves(states)]


def assert_near_float64(problem, **plan):
    """A step of int8 is 1/127 of the largest value, and a few of them add up."""
    exact = [value for name, value in exact_results(problem, "cpu").items() if not name.startswith("d_")]
    for got, wanted in zip(quantized_results(problem, **plan), exact, strict=True):
        assert (got.dtype, got.shape) == (torch.float32, wanted.shape)
        assert (got - wanted).norm() <= 0.02 * wanted.norm(), f"{problem}, {plan}"


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_every_option(plan, instruction_set):
    features = [
        "no_state no_bias batch_first",
        "packed bidirectional",
        "dropout strided return_states",
        ALL_OPTIONS,
    ]
    for problem in each_cell_with(features, steps=7, batch=9, hidden=46):
        assert_near_float64(problem, instruction_set=instruction_set, **plan)


@pytest.mark.parametrize("seed", range(25))
def test_random_problems(seed):
    draw = random.Random(seed)
    cell = draw.choice(list(CELLS))
    sizes = draw.randint(1, 6), draw.randint(1, 30), draw.choice([1, 2, 30, 131, 4099]), draw.randint(8, 140)
    problem = Problem(cell, possible(cell, draw.sample(FEATURES, 3)), *sizes, seed=seed)
    assert_near_float64(problem, instruction_set=draw.choice(instruction_sets()), **draw.choice(PLANS))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("inputs", [3, 64, 9001])
def test_sums_of_integers_are_exact_at_both_ends_of_the_range(inputs, instruction_set):
    """vpmaddubsw would saturate on these, and one long sum in int32 would lose float32's bits."""
    layer = fused_rnn.RNNCell(inputs, 20, bias=False, nonlinearity="relu")
    signs = torch.where(torch.rand(20, inputs) < torch.linspace(0, 1, 20)[:, None], 1.0, -1.0)
    layer.weight_ih.data.copy_(signs)
    input = torch.stack([torch.ones(inputs), -torch.ones(inputs), torch.rand(inputs).round()])
    with force_plan(instruction_set):
        torch.testing.assert_close(quantized(layer)(input), layer(input), rtol=2e-4, atol=1e-2)


def torch_s_int8(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), {nn.LSTM, nn.GRU})[0]


@pytest.mark.skipif(not hasattr(torch.ao.quantization, "quantize_dynamic"), reason="torch has removed it")
@pytest.mark.parametrize("kind", hostile.KINDS[:-2], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize(("steps", "batch"), [(3, 8), (12, 32)])
def test_errs_less_than_torch_s_int8(steps, batch, name, kind):
    layer = getattr(nn, name)(48, 96).requires_grad_(False)
    tensors = hostile.tensors_for(layer, kind, steps, batch)
    layer.load_state_dict(tensors, strict=False)
    input, h0 = tensors["input"], tensors["h0"]
    exact = copy.deepcopy(layer).double()(input.double(), hostile.state_for(layer, h0.double()))[0]
    ours, theirs = (
        relative_error(model(input, hostile.state_for(layer, h0))[0], exact)
        for model in (quantized(layer), torch_s_int8(layer))
    )
    assert ours < theirs
    if kind is hostile.raw_features:
        assert ours < 0.012


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_spoils_its_row_alone(value):
    layer, input = quantize(GRU(30, 20)), torch.randn(4, 6, 30)
    wanted = layer(input)[0]
    input[2, 1, 17], wanted[2:, 1] = value, torch.nan
    torch.testing.assert_close(layer(input)[0], wanted, rtol=0, atol=0, equal_nan=True)


def test_zero_weights_and_inputs_give_zeros():
    layer = LSTM(5, 6, bias=False)
    nn.init.zeros_(layer.weight_hh_l0)
    layer.weight_ih_l0.data[:, 1:] = 0
    input = torch.randn(3, 2, 5) * torch.tensor([0, 1, 1, 1, 1])
    assert not quantize(layer)(input)[0].any()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(9, 12), nn.Linear(20, 9)
        self.layer = self.alias = nn.LSTM(12, 40, 2, proj_size=20)
        self.cells = nn.ModuleList([fused_rnn.GRUCell(20, 20, reset_after=False), nn.RNNCell(20, 20, False)])

    def forward(self, tokens):
        self.layer.flatten_parameters()
        h = self.layer(self.embedding(tokens))[0][-1]
        return self.readout(self.cells[1](self.cells[0](h, h)))


TOKENS = torch.arange(18).view(6, 3) % 9


def test_a_model_is_changed_in_place_and_only_in_its_layers():
    model = Model()
    wanted, layer, readout = model(TOKENS), model.layer, model.readout.weight
    assert quantize(quantize(model)) is model
    assert model.layer is layer is model.alias and model.readout.weight is readout
    assert isinstance(layer, nn.LSTM) and "quantized=True" in repr(layer)
    assert 1e-4 < relative_error(model.eval().float()(TOKENS), wanted) < 0.01
    assert "products: int8" in fused_rnn.explain(layer, torch.zeros(2, 3, 12))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_and_checkpoints(duplicate):
    model, other, file = quantize(Model()), quantize(Model()), io.BytesIO()
    twin, wanted = duplicate(model), model(TOKENS)
    torch.save(twin.state_dict(), file)
    twin.load_state_dict(other.state_dict())
    assert_same_bits((twin(TOKENS), model(TOKENS)), (other(TOKENS), wanted))
    with force_plan("portable"):
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(other.state_dict(), model.state_dict())
    assert relative_error(other(TOKENS), wanted) < 2e-3


def test_the_checkpoint_is_as_documented_and_small():
    layer = LSTM(100, 150, 2)
    state = quantized(layer).state_dict()
    values, rows, columns = (
        state[f"weight_hh_l1_{part}"] for part in ("int8", "row_scales", "column_scales")
    )
    assert values.dtype == torch.int8 and values.abs().amax(1).eq(127).all()
    assert relative_error(values * rows[:, None] * columns, layer.weight_hh_l1) < 0.005
    size = sum(weight.nbytes for weight in layer.parameters())
    assert sum(part.nbytes for part in state.values()) < 0.28 * size
    assert quantize(layer).weight_hh_l1.packed.bytes < 0.3 * 4 * values.numel()
    assert {name for name, _ in layer.named_parameters()} == {key for key in state if "bias" in key}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("weight_ih_l0_int8", torch.zeros(12, 3), "must be torch.int8"),
        ("weight_ih_l0_int8", torch.full((12, 3), -128, dtype=torch.int8), "between -127 and 127"),
        ("weight_ih_l0_row_scales", torch.ones(11), r"shape \(12,\)"),
        ("weight_ih_l0_column_scales", torch.full((3,), torch.nan), "NaN"),
        ("weight_ih_l0_row_scales", None, "Missing key"),
        ("weight_ih_l0", torch.zeros(12, 3), "before quantize"),
    ],
)
def test_a_wrong_checkpoint_is_named(key, value, cause):
    layer = quantize(GRU(3, 4))
    state = {name: part for name, part in (layer.state_dict() | {key: value}).items() if part is not None}
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(state)


def test_gradients_are_refused():
    model = quantize(Model())
    with pytest.raises(RuntimeError, match="inference only"):
        model(TOKENS).sum().backward()
    with pytest.raises(RuntimeError, match="inference only"):
        model.layer.weight_ih_l0.requires_grad_()
    with pytest.raises(RuntimeError, match="inference only"):
        model.layer.requires_grad_()(torch.zeros(2, 12))[0].sum().backward()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_derived_weights_are_taken_as_they_are(wrap):
    layer, input = wrap(nn.GRU(7, 20), "weight_hh_l0").eval(), torch.randn(5, 2, 7)
    wanted = layer(input)[0]
    assert relative_error(quantize(layer)(input)[0], wanted) < 0.01
    quantize(nn.GRU(7, 20)).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_a_compiled_model_runs_them_between_its_graphs(allow_rnn):
    model = quantize(Model())
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), torch.no_grad():
        torch.compiler.reset()
        assert_same_bits(torch.compile(model, backend="eager")(TOKENS), model(TOKENS))


def test_the_usual_ways_to_call():
    layer, input = LSTM(7, 20, batch_first=True), torch.randn(3, 5, 7)
    small = quantized(layer)
    wanted = small(input)[0]
    torch.testing.assert_close(small(input[1])[0], wanted[1])
    assert_same_bits(small(input[:0]), layer(input[:0]))
    with torch.inference_mode(), torch.profiler.profile():
        assert_same_bits(quantized(layer)(input)[0], wanted)
    with torch.autocast("cpu"):
        assert_same_bits(small(input.bfloat16()), small(input.bfloat16().float()))
    assert_same_bits(quantized(layer.double())(input)[0], wanted)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("use", "error", "cause"),
    [
        (lambda layer: layer(torch.zeros(2, 1, 4)), RuntimeError, "Expected 3, got 4"),
        (lambda layer: layer(torch.zeros(2, 1, 3).double()), ValueError, "dtype"),
        (
            lambda layer: layer(torch.zeros(2, 1, 3), torch.zeros(1, 2, 4)),
            RuntimeError,
            "Expected hidden size",
        ),
        (lambda layer: layer(torch.zeros(2, 1, 3), lengths=[3]), ValueError, "lengths"),
        (
            lambda layer: torch.jit.trace(lambda x: layer(x), torch.zeros(2, 1, 3)),
            RuntimeError,
            "cannot be traced",
        ),
        (lambda layer: torch.export.export(layer, (torch.zeros(2, 1, 3),)), RuntimeError, "cannot be traced"),
        (lambda layer: torch.vmap(layer)(torch.zeros(2, 1, 3)), RuntimeError, "cannot be traced"),
        (torch.jit.script, RuntimeError, "quantized"),
        (fused_rnn.revert, ValueError, "quantized"),
        (lambda layer: Stream(layer, precision="tf32"), ValueError, "streams in int8"),
    ],
)
def test_what_a_quantized_layer_refuses(use, error, cause):
    with pytest.raises(error, match=cause):
        use(quantize(GRU(3, 4)))


def test_what_cannot_be_quantized_is_named_and_nothing_changes():
    model = nn.Sequential(nn.GRU(3, 4), nn.GRU(3, 4))
    model[1].weight_hh_l0.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"cannot quantize 1: .*NaN"):
        quantize(model)
    assert type(model[0]) is nn.GRU
    with pytest.raises(ValueError, match="on meta"):
        quantize(GRU(3, 4, device="meta"))
    with pytest.warns(UserWarning, match="Mine is a subclass"):
        quantize(type("Mine", (nn.GRU,), {})(3, 4))


@pytest.mark.parametrize("name", CELLS)
def test_an_int8_stream_is_the_quantized_layer(name):
    layer = Problem(name, possible(name, ALL_OPTIONS.split()) - {"bidirectional"}).module().eval()
    frames = torch.randn(6, 1, 7)
    wanted = quantized(layer)(frames)[0]
    for stream in (Stream(layer, precision="int8"), Stream(quantized(layer))):
        torch.testing.assert_close(torch.stack([stream(frame) for frame in frames]), wanted)
