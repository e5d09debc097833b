"""from_onnx against ONNX Runtime."""

import copy
import io
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from namesakes import HIDDEN, INPUTS, assert_identical, assert_same, build, example, floats
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fused_rnn

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
KINDS = [
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("RNN", {}),
    ("RNN", {"activations": ["Relu"]}),
]
STEPS, BATCH = 6, 4


def values_for(op, roles, direction="forward"):
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    shapes = {"X": (STEPS, BATCH, INPUTS), "W": (count, rows, INPUTS), "R": (count, rows, HIDDEN)}
    shapes |= {"B": (count, 2 * rows), "P": (count, 3 * HIDDEN)}
    shapes |= dict.fromkeys(["initial_h", "initial_c"], (count, BATCH, HIDDEN))
    values = {role: torch.randn(shape).numpy() / 2 for role, shape in shapes.items()}
    values["sequence_lens"] = np.array([3, 6, 1, 5], "int32")
    return {role: values[role] for role in ("X", "W", "R", *roles)}


def node_for(op, values, name="node", **attributes):
    inputs = [role if role in values else "" for role in ROLES[: 8 if op == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    return helper.make_node(op, inputs, outputs, name, **{"hidden_size": HIDDEN} | attributes)


def graph_of(nodes, values, fed=()):
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(values[n].dtype), None) for n in fed
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    stored = [numpy_helper.from_array(value, name) for name, value in values.items() if name not in fed]
    return helper.make_graph(nodes, "graph", inputs, outputs, stored)


def model_of(nodes, values, fed=("X",), opset=17):
    return helper.make_model(
        graph_of(nodes, values, fed), ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
    )


def simple(op="LSTM", roles=("B",), **attributes):
    values = values_for(op, roles, attributes.get("direction"))
    return model_of([node_for(op, values, **attributes)], values), values


def run(model, values):
    """The results, with Y in our layout."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    Y, *state = map(
        torch.from_numpy, session.run(None, {i.name: values[i.name] for i in session.get_inputs()})
    )
    return [Y.transpose(1, 2).flatten(2), *state]


def assert_reproduced(model, values, key="node"):
    layer = fused_rnn.from_onnx(model)[key]
    assert_same(floats(layer(torch.from_numpy(values["X"]))), run(model, values))


@given(
    kind=st.sampled_from(KINDS),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    roles=st.sets(st.sampled_from(ROLES[3:])),
    are_stored=st.booleans(),
    layout=st.sampled_from([0, 1]),
)
def test_results_are_onnx_runtime_s(kind, direction, roles, are_stored, layout):
    op, attributes = kind
    attributes = {**attributes, "direction": direction}
    if direction == "bidirectional" and "activations" in attributes:
        attributes["activations"] = attributes["activations"] * 2
    values = values_for(
        op, [role for role in ROLES[3 : 8 if op == "LSTM" else 6] if role in roles], direction
    )
    fed = ["X"] + [role for role in ROLES[4:7] if role in values and not are_stored]
    expected = run(model_of([node_for(op, values, **attributes)], values, fed), values)

    tensors = {role: torch.from_numpy(values[role]) for role in fed}
    state = [
        tensors.get(role, torch.zeros_like(part)) for role, part in zip(ROLES[5:], expected[1:], strict=False)
    ]
    hx = None if are_stored else state[0] if len(state) == 1 else state
    if layout:  # ONNX Runtime lacks it
        values |= {role: values[role].swapaxes(0, 1) for role in ROLES[5:7] if role in values}
    (layer,) = fused_rnn.from_onnx(
        model_of([node_for(op, values, layout=layout, **attributes)], values, fed)
    ).values()
    output, final = layer(tensors["X"].transpose(0, layout), hx, lengths=tensors.get("sequence_lens"))
    assert_same([output.transpose(0, layout), *floats(final)], expected)
    is_plain = direction != "reverse" and not (are_stored and values.keys() & set(ROLES[4:7]))
    assert (type(layer) is getattr(fused_rnn, op)) == is_plain


FUNCTIONS = [
    *((name, [], []) for name in ("Relu", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu", "Tanh")),
    *((name, [0.3], []) for name in ("LeakyRelu", "ThresholdedRelu", "Elu")),
    *((name, [0.7], [0.4]) for name in ("HardSigmoid", "Affine", "ScaledTanh")),
]


@pytest.mark.filterwarnings("error:fused_rnn runs this cell")
@pytest.mark.parametrize(("name", "alphas", "betas"), FUNCTIONS)
@pytest.mark.parametrize("kind", [KINDS[0], *KINDS[2:4]])
def test_activations(kind, name, alphas, betas):
    """Beside a second function with parameters, which shows the order that they are read in."""
    op, attributes = kind
    given, other = (name, alphas, betas), ("HardSigmoid", [0.25], [0.45]) if alphas else ("Sigmoid", [], [])
    for gates, candidate in ((other, given), (given, other)):
        functions = [gates, candidate, candidate][: 3 if op == "LSTM" else 2] * 2
        names, *parameters = zip(*functions, strict=True)
        keys = zip(("activation_alpha", "activation_beta"), parameters, strict=True)
        settings = {key: [value for part in parts for value in part] for key, parts in keys if any(parts)}
        model, values = simple(op, activations=names, direction="bidirectional", **settings, **attributes)
        values["X"] = values["X"][:3]
        assert_reproduced(model, values)


def test_input_forget_and_peepholes_with_a_hard_sigmoid():
    functions = ["HardSigmoid", "Softsign", "Softsign"]
    assert_reproduced(*simple(roles=("B", "P"), activations=functions, input_forget=1))


def test_layout_is_that_of_onnx_s_own_evaluator():
    model, values = simple("GRU", layout=1)
    Y, Y_h = map(torch.from_numpy, ReferenceEvaluator(model).run(None, {"X": values["X"]}))
    output, h = fused_rnn.from_onnx(model)["node"](torch.from_numpy(values["X"]))
    assert_same((output, h), (Y.flatten(2), Y_h.transpose(0, 1)))


def test_weights_in_constant_nodes_computed_or_dequantized():
    values = values_for("LSTM", ["B"])
    node = node_for("LSTM", values)
    nodes = [
        helper.make_node("Constant", [], ["B"], value=numpy_helper.from_array(values.pop("B"))),
        helper.make_node("Cast", ["halved"], ["transposed"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["transposed"], ["W"], perm=[0, 2, 1]),
        helper.make_node("DequantizeLinear", ["rounded", "scale", "zero"], ["R"], axis=1),
    ]
    values["halved"] = values.pop("W").swapaxes(1, 2).astype("float16")
    values["rounded"] = (values.pop("R") * 50).astype("int8")
    values["scale"], values["zero"] = (
        np.linspace(0.01, 0.03, 20, dtype="float32"),
        np.arange(20, dtype="int8"),
    )
    assert_reproduced(model_of([*nodes, node], values, opset=13), values)


def test_subgraphs_see_outer_weights_and_names_stay_apart():
    values = values_for("GRU", [])
    outer = {"X": values["X"], "W": values["W"]}
    branches = {}
    for side in ("then", "else"):
        node = helper.make_node(
            "GRU", ["X", "W", "R"], [f"{side}_Y", f"{side}_h"], "twin", hidden_size=HIDDEN
        )
        branches[f"{side}_branch"] = graph_of([node], {"R": values_for("GRU", [])["R"]})
    choice = helper.make_node("If", ["which"], ["Y", "Y_h"], **branches)
    for key, which in (("twin", False), ("twin#2", True)):  # make_node sorts its attributes
        outer["which"] = np.array(which)
        assert_reproduced(model_of([choice], outer, ("X", "which")), outer, key)


def test_a_nameless_node_in_a_function():
    values = values_for("RNN", ["B"])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    model = model_of([helper.make_node("Block", list(values), ["Y", "Y_h"], domain="local")], values)
    body = [node_for("RNN", values, name="", activations=["Tanh"])]
    model.functions.append(
        helper.make_function("local", "Block", list(values), ["Y", "Y_h"], body, opsets[:1])
    )
    model.opset_import.append(opsets[1])
    assert_reproduced(model, values, "Y")


def test_a_path_with_external_data(tmp_path):
    (model, values), path = simple(), tmp_path / "model.onnx"
    expected = run(model, values)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    for given_path in (path, str(path)):
        assert_same(floats(fused_rnn.from_onnx(given_path)["node"](torch.from_numpy(values["X"]))), expected)
    with pytest.raises(ValueError, match="external data that was not loaded"):
        fused_rnn.from_onnx(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_dtype_is_kept(dtype):
    name = str(dtype).removeprefix("torch.")  # onnx has taught NumPy bfloat16
    values = {role: value.astype(name) for role, value in values_for("RNN", []).items()}
    layer = fused_rnn.from_onnx(model_of([node_for("RNN", values)], values))["node"]
    assert_identical(layer.weight_hh_l0, torch.tensor(values["R"][0].astype("float64")).to(dtype))


@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_torch_s_own_file(folded):
    theirs, file, input = build(nn, "LSTM", num_layers=2, bidirectional=True), io.BytesIO(), example("LSTM")
    torch.onnx.export(theirs, (input,), file, dynamo=False, do_constant_folding=folded)
    first, second = fused_rnn.from_onnx(onnx.load_from_string(file.getvalue())).values()
    assert_identical([*first.parameters(), *second.parameters()], list(theirs.parameters()))
    assert_same(second(first(input)[0])[0], theirs(input)[0])


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("LSTM", {"clip": 0.5}, "clip=0.5"),
        ("LSTM", {"activations": ["Swish", "Tanh", "Tanh"]}, "Swish in its activations is unknown"),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Relu"]}, "activations.* not tanh and relu"),
        ("LSTM", {"activations": ["Relu"] * 3, "input_forget": 1}, "input_forget=1 .* relu at the gates"),
        (
            "GRU",
            {"activations": ["Sigmoid", "Affine"]},
            "Affine in its activations lacks an activation_alpha",
        ),
        (
            "GRU",
            {"activations": ["Sigmoid", "Elu"] * 2, "activation_alpha": [0.5], "direction": "bidirectional"},
            "activations.* differ between the directions",
        ),
        ("GRU", {"activations": ["Sigmoid"]}, "activations.* should have 2 entries"),
        ("RNN", {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "activations.* differ"),
        (
            "RNN",
            {"activations": ["LeakyRelu"], "activation_alpha": [0.1]},
            r"activations.* not leaky_relu\(0.1\)",
        ),
        ("GRU", {"input_forget": 1}, "input_forget=1"),
        ("GRU", {"direction": "sideways"}, "direction='sideways'"),
        ("GRU", {"layout": 2}, "layout=2"),
        ("GRU", {"hidden_size": 4}, r"W has shape \(1, 15, 3\), where .* hidden_size=4"),
        ("GRU", {"domain": "mine"}, "its domain is 'mine'"),
    ],
)
def test_what_cannot_be_reproduced_is_named(op, attributes, message):
    with pytest.raises(ValueError, match=f"cannot import the {op} node 'node': {message}"):
        fused_rnn.from_onnx(simple(op, **attributes)[0])


def test_weights_that_vary_are_refused():
    values = values_for("GRU", [])
    node = node_for("GRU", values)
    with pytest.raises(ValueError, match="its weight R, 'R', is not a constant"):
        fused_rnn.from_onnx(model_of([node], values, ("X", "R")))
    drawn = helper.make_node("RandomNormal", [], ["W"], shape=values.pop("W").shape)
    with pytest.raises(ValueError, match="its weight W, 'W', is not a constant"):
        fused_rnn.from_onnx(model_of([drawn, node], values))
    with pytest.raises(ValueError, match="does not define 'W'"):
        fused_rnn.from_onnx(model_of([node], values))
    with pytest.raises(TypeError, match=r"expected a path or an onnx\.ModelProto, got Linear"):
        fused_rnn.from_onnx(nn.Linear(2, 2))


def test_a_quantized_node_is_refused(tmp_path):
    values = values_for("LSTM", ["B"])
    model = model_of([node_for("LSTM", values)], values)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx")
    with pytest.raises(ValueError, match=r"DynamicQuantizeLSTM node .* before quantization"):
        fused_rnn.from_onnx(tmp_path / "int8.onnx")


def test_a_layer_with_additions_never_loses_them():
    values = values_for("LSTM", ["initial_c"])
    values |= {"X": values["X"][:, :1], "initial_c": values["initial_c"][:, :1]}
    model = model_of([node_for("LSTM", values, direction="reverse")], values)
    layer, input, expected = (
        fused_rnn.from_onnx(model)["node"],
        torch.from_numpy(values["X"]),
        run(model, values),
    )
    assert "reverse=True, initial_h=stored" in str(layer)
    for same in (
        copy.deepcopy(layer),
        fused_rnn.revert(layer),
        torch.export.export(layer, (input,)).module(),
    ):
        assert_same(floats(same(input)), expected)
    assert_same(layer(input[:, 0], lengths=STEPS)[0], expected[0][:, 0])
    assert_same(layer(input.expand(-1, 3, -1))[0], expected[0].expand(-1, 3, -1))
    assert torch.autograd.gradcheck(
        lambda x: copy.deepcopy(layer).double()(x, lengths=[4])[0], input.double().requires_grad_()
    )

    with pytest.raises(ValueError, match="cannot stream one that has reverse=True"):
        fused_rnn.Stream(layer)
    with (
        pytest.raises(RuntimeError, match=r"cannot compile .* with reverse"),
        pytest.warns(match="deprecated"),
    ):
        torch.jit.script(layer)
    for arguments, message in [
        ({"input": pack_sequence([input[:, 0]])}, "takes no PackedSequence"),
        ({"input": input[0, 0]}, "2D or 3D"),
        ({"input": input, "return_states": True}, "runs in reverse"),
        ({"input": input, "lengths": [7]}, "lengths must lie between"),
        ({"input": input, "lengths": [1, 2]}, "lengths must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(**arguments)


def test_importing_the_package_imports_neither():
    check = "import sys, fused_rnn; assert not {'onnx', 'keras'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
