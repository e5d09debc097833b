import io
import math

import onnx
import onnxruntime
import pytest
import torch
from namesakes import CELLS, assert_same, build, example, floats, random_state
from onnxruntime import quantization
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fused_rnn
from fused_rnn._export import initializers

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own deprecations and advice
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


class Flat(nn.Module):
    """A layer with tensors for arguments and results: input, then `keyword` if any, then the state."""

    def __init__(self, layer, keyword=None, **fixed):
        super().__init__()
        self.layer, self.keyword, self.fixed = layer, keyword, fixed

    def forward(self, input, extra=None, h=None, c=None):
        keywords = {self.keyword: extra} if self.keyword else {}
        return tuple(floats(self.layer(input, h if c is None else (h, c), **keywords, **self.fixed)))


def export(model, inputs, axes=None, dynamo=True):
    """`axes` maps each input's dynamic axes to names."""
    if dynamo:
        shapes = axes and tuple({axis: Dim.DYNAMIC for axis in named} for named in axes)
        return torch.onnx.export(model.eval(), inputs, dynamic_shapes=shapes, verbose=False).model_proto
    file, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    dynamic_axes = axes and dict(zip(names, axes, strict=True))
    torch.onnx.export(model.eval(), inputs, file, input_names=names, dynamic_axes=dynamic_axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def run(proto, inputs):
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def count(proto, op_type):
    return sum(node.op_type == op_type for node in proto.graph.node)


@each_exporter
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"bidirectional": True, "batch_first": True, "dropout": 0.5}),
        ("GRU", {"bias": False}),
        ("RNN", {"bidirectional": True}),
    ],
)
def test_standard_nodes_run_at_other_shapes(name, options, dynamo):
    model = Flat(build(fused_rnn, name, num_layers=2, **options))
    proto = export(model, (example(name),), [{0: "first", 1: "second"}], dynamo)
    assert count(proto, name) == 2
    expected = Flat(build(nn, name, num_layers=2, **options)).eval()
    for input in (example(name, 11, 2), example(name, 1, 1)):
        assert_same(run(proto, [input]), expected(input))


@each_exporter
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"peephole": True, "recompute": True}),
        ("GRU", {"reset_after": False, "recurrent_dropout": 0.5}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
def test_lengths_states_and_options(name, options, dynamo):
    model = Flat(build(fused_rnn, name, num_layers=2, bidirectional=True, **options), "lengths").eval()

    def inputs(lengths):
        input = example(name, 7 + len(lengths), len(lengths))
        return input, torch.tensor(lengths), *floats(random_state(model.layer, input))

    axes = [{0: "time", 1: "batch"}, {0: "batch"}] + [{1: "batch"}] * (2 if name == "LSTM" else 1)
    proto = export(model, inputs([3, 9]), axes, dynamo)
    assert count(proto, name) == 2
    for other in (inputs([12, 0, 4, 1, 0]), inputs([0])):
        assert_same(run(proto, other), model(*other))


@each_exporter
def test_a_mask_of_any_shape(dynamo):
    model = Flat(build(fused_rnn, "GRU", num_layers=2, bidirectional=True), "mask").eval()

    def inputs(steps, batch):
        input, mask = example("GRU", steps, batch), torch.rand(steps, batch) < 0.6
        mask[:, -1] = False
        return input.masked_fill(~mask[..., None], torch.nan), mask, random_state(model.layer, input)

    proto = export(model, inputs(6, 3), [{0: "time", 1: "batch"}] * 2 + [{1: "batch"}], dynamo)
    assert count(proto, "GRU") == 2
    other = inputs(9, 5)
    assert_same(run(proto, other), model(*other))


@each_exporter
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in CELLS), ("LSTMCell", {"layer_norm": True})]
)
def test_cells(name, options, dynamo):
    model = Flat(build(fused_rnn, name, **options))
    proto = export(model, (example(name),), [{0: "batch"}], dynamo)
    input = example(name, batch=9)
    assert_same(run(proto, [input]), model(input))


@each_exporter
@pytest.mark.parametrize(
    ("option", "options", "keywords"),
    [
        ("proj_size", {"proj_size": 2}, {}),
        ("layer_norm", {"layer_norm": True}, {}),
        ("zoneout", {"zoneout": 0.1}, {}),
        ("reset", {}, {"reset": torch.zeros(6, 4, dtype=torch.bool)}),
        ("return_states", {}, {"return_states": True}),
    ],
)
def test_what_onnx_cannot_express_is_named(option, options, keywords, dynamo):
    model = Flat(build(fused_rnn, "LSTM", **options), **keywords)
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=f"cannot express {option}"):
        export(model, (example("LSTM"),), dynamo=dynamo)


@each_exporter
def test_a_bare_layer(dynamo):
    layer, input = build(fused_rnn, "LSTM"), example("LSTM")
    state = random_state(layer, input)
    assert_same(run(export(layer, (input,), dynamo=dynamo), [input]), floats(layer(input)))
    proto = export(layer, (input, state), dynamo=dynamo)
    assert_same(run(proto, [input, *state]), floats(layer(input, state)))


def computed_weights(proto):
    stored = {tensor.name for tensor in proto.graph.initializer} | {""}
    nodes = [node for node in proto.graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    assert nodes
    return [name for node in nodes for name in [*node.input[1:4], *node.input[7:]] if name not in stored]


@each_exporter
def test_onnx_runtime_quantizes_a_large_layer(dynamo, tmp_path):
    model, input = (
        Flat(fused_rnn.LSTM(128, 128, 2, bidirectional=True, peephole=True)),
        torch.randn(6, 4, 128),
    )
    proto, expected = export(model, (input,), dynamo=dynamo), list(model(input))
    assert not computed_weights(proto)
    assert_same(run(proto, [input]), expected)

    quantization.quantize_dynamic(proto, path := tmp_path / "int8.onnx")
    assert count(onnx.load(path), "DynamicQuantizeLSTM") == 2
    assert path.stat().st_size < 0.3 * 4 * sum(weight.numel() for weight in model.parameters())
    session = onnxruntime.InferenceSession(path)
    output = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: input.numpy()})[0])
    assert (output - expected[0]).norm() < 0.03 * expected[0].norm()


def test_large_weights_are_stored_once_unless_they_depend_on_the_input():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = parametrizations.weight_norm(fused_rnn.GRUCell(128, 128), "weight_hh")
            self.rnn = fused_rnn.RNN(128, 128)

        def forward(self, input):
            h = self.cell(input[2], self.cell(input[1], self.cell(input[0])))
            weights = dict(self.rnn.named_parameters()) | {"weight_ih_l0": self.rnn.weight_ih_l0 * h.mean()}
            return fused_rnn.functional.rnn(input, weights, h.unsqueeze(0))

    model, input = Model(), torch.randn(3, 4, 128)
    proto = export(model, (torch.randn_like(input),))
    assert len(computed_weights(proto)) == 1
    stored = sum(math.prod(tensor.dims) for tensor in proto.graph.initializer)
    assert stored < 1.01 * sum(weight.numel() for weight in model.parameters())
    assert_same(run(proto, [input]), list(model(input)))


def test_without_the_optimizer_s_private_registry(monkeypatch):
    monkeypatch.setattr(initializers, "_add_rule", initializers._add_rule.__wrapped__)
    monkeypatch.delattr("onnxscript.optimizer._constant_folding.register")
    model, input = Flat(fused_rnn.GRU(128, 128)), torch.randn(3, 4, 128)
    proto = export(model, (input,))
    assert computed_weights(proto)
    assert_same(run(proto, [input]), list(model(input)))


def test_an_exported_program_converts_too():
    model = Flat(build(fused_rnn, "GRU")).eval()
    program = torch.export.export(model, (example("GRU"),), dynamic_shapes=({0: Dim("time")},))
    proto, input = torch.onnx.export(program, verbose=False).model_proto, example("GRU", 9)
    assert count(proto, "GRU") == 1
    assert_same(run(proto, [input]), model(input))


def test_legacy_exporter_takes_packing_and_scripts():
    class Packs(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = build(fused_rnn, "LSTM", bidirectional=True)

        def forward(self, input, lengths):
            return pad_packed_sequence(self.rnn(pack_padded_sequence(input, lengths))[0])[0]

    class Plain(Packs):
        def forward(self, input):
            return self.rnn(input)[0]

    axes = [{0: "time", 1: "batch"}, {0: "batch"}]
    proto = export(Packs(), (example("LSTM"), torch.tensor([6, 4, 4, 1])), axes, dynamo=False)
    inputs = example("LSTM", 8, 2), torch.tensor([8, 3])
    assert_same(run(proto, inputs), [Packs()(*inputs)])
    proto = export(torch.jit.script(Plain()), (example("LSTM"),), axes[:1], dynamo=False)
    assert_same(run(proto, inputs[:1]), [Plain()(inputs[0])])
