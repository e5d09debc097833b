"""from_onnx."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._export.onnx import NODES, PEEPHOLE_ORDER
from .._nn.activations import NamedActivation
from .layer import Layer, activation_options, in_our_order, make_layer, to_tensor

if TYPE_CHECKING:
    from .._export.onnx_graph import Scope

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# Our cell, for its gate order, and the places of one direction's activations with their defaults.
_OPERATORS = {
    "LSTM": ("lstm", {"gates": "Sigmoid", "candidate": "Tanh", "output": "Tanh"}),
    "GRU": ("gru", {"gates": "Sigmoid", "candidate": "Tanh"}),
    "RNN": ("rnn_tanh", {"candidate": "Tanh"}),
}
# ONNX Runtime's own recurrent operators
_FOREIGN = {
    "DynamicQuantizeLSTM": "it rounds its operands to 8 bits. Import the model from before quantization",
    "AttnLSTM": "it has attention",
}
_CHANGE_NO_RESULT = ("output_sequence",)  # it only says whether Y is wanted
# Our name for each function, and the defaults of the parameters that it takes.
_PARAMETERS = ("activation_alpha", "activation_beta")
_ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    **{name: (name, ()) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus")},
    "affine": ("affine", (None, None)),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (None,)),
    "scaledtanh": ("scaled_tanh", (None, None)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "elu": ("elu", (1.0,)),
}


def from_onnx(model: Any) -> dict[str, Layer]:
    """`{node name: layer}` for each LSTM, GRU and RNN node of a path or a `ModelProto`, in subgraphs too.

    The layers have copies of the weights, and are in eval mode. A node without a name goes by its first
    output, and a name that comes again gets `#2`, `#3` and so on. A setting that cannot be reproduced
    raises ValueError, which names it.
    """
    from .._export import onnx_graph  # imports onnx

    layers: dict[str, Layer] = {}
    for node, scope in onnx_graph.walk(onnx_graph.load(model)):
        if node.op_type not in _OPERATORS and node.op_type not in _FOREIGN:
            continue
        name = key = node.name or next(filter(None, node.output), node.op_type)
        repeat = 1
        while key in layers:
            repeat += 1
            key = f"{name}#{repeat}"
        try:
            if node.op_type in _FOREIGN or not onnx_graph.is_standard(node):
                raise ValueError(_FOREIGN.get(node.op_type, f"its domain is {node.domain!r}"))
            inputs = {role: given for role, given in zip(_INPUTS, node.input, strict=False) if given}
            layers[key] = _read(node.op_type, onnx_graph.attributes_of(node), inputs, scope)
        except ValueError as error:
            raise ValueError(f"cannot import the {node.op_type} node {key!r}: {error}") from error.__cause__
    return layers


def _read(family: str, attributes: dict[str, Any], inputs: dict[str, str], scope: "Scope") -> Layer:
    """Takes from `attributes` each one that it has dealt with."""
    direction = attributes.pop("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"direction={direction!r} is unknown")
    count = 2 if direction == "bidirectional" else 1
    options = _activations(family, attributes, count)
    options["batch_first"] = _switch(attributes, "layout")
    if family == "GRU":
        options["reset_after"] = _switch(attributes, "linear_before_reset")
    if "P" in inputs:
        options["peephole"] = True
    is_coupled = family == "LSTM" and _switch(attributes, "input_forget")
    if is_coupled and not _is_symmetric(options["gate_activation"]):
        raise ValueError(
            f"input_forget=1 cannot be reproduced with {options['gate_activation']} at the gates"
        )
    hidden_size = attributes.pop("hidden_size", None)
    for name, value in attributes.items():
        if name not in _CHANGE_NO_RESULT:
            raise ValueError(f"{name}={value!r} cannot be reproduced")

    directions = _weights(family, inputs, scope, count, hidden_size)
    for weights in directions if is_coupled else ():
        _couple_gates(weights)
    stored = _stored_arguments(family, inputs, scope, directions, options["batch_first"])
    return make_layer(family, directions, options, {"reverse": direction == "reverse", **stored})


def _switch(attributes: dict[str, Any], name: str) -> bool:
    value = attributes.pop(name, 0)
    if value not in (0, 1):
        raise ValueError(f"{name}={value!r} is unknown")
    return bool(value)


def _activations(family: str, attributes: dict[str, Any], count: int) -> dict[str, Any]:
    places = _OPERATORS[family][1]
    names = attributes.pop("activations", None) or list(places.values()) * count
    # The RNN's default in the specification has two, whatever the direction.
    if len(names) != len(places) * count and not (family == "RNN" and len(names) == 2):
        raise ValueError(f"activations={names} should have {len(places) * count} entries")
    unread = {key: iter(attributes.pop(key, ())) for key in _PARAMETERS}
    functions = [_activation(name, unread) for name in names[: len(places) * count]]
    if functions[: len(places)] != functions[-len(places) :]:
        raise ValueError(f"activations={names} differ between the directions, or their parameters do")
    return activation_options(family, dict(zip(places, functions, strict=False)), f"activations={names}")


def _activation(given: str, unread: dict[str, Iterator[float]]) -> NamedActivation:
    """Each function takes the next alpha and beta only if it has a use for them."""
    if given.lower() not in _ACTIVATIONS:
        raise ValueError(f"{given} in its activations is unknown")
    name, defaults = _ACTIVATIONS[given.lower()]
    parameters = []
    for key, default in zip(_PARAMETERS, defaults, strict=False):
        if (value := next(unread[key], default)) is None:
            raise ValueError(f"{given} in its activations lacks an {key}, and runtimes differ in the default")
        parameters.append(float(np.float32(value)))  # so that a default equals its given twin
    return NamedActivation(name, tuple(parameters))


def _is_symmetric(gate: NamedActivation | None) -> bool:
    """Whether 1 - gate(a) is gate(-a)."""
    return gate is None or (gate.name in ("hard_sigmoid", "affine") and gate.parameters[1] == 0.5)


def _weights(
    family: str, inputs: dict[str, str], scope: "Scope", count: int, hidden_size: int | None
) -> list[dict[str, Tensor]]:
    given = {}
    for role in ("W", "R", "B", "P"):
        if role in inputs and scope.varies(inputs[role]):
            raise ValueError(f"its weight {role}, {inputs[role]!r}, is not a constant of the model")
        if role in inputs:
            given[role] = to_tensor(scope.constant(inputs[role]), role)
        if role in ("W", "R") and (role not in given or given[role].dim() != 3):
            raise ValueError(f"its weight {role} must be a tensor with three axes")
    order = NODES[_OPERATORS[family][0]].gate_order
    hidden = given["R"].shape[2] if hidden_size is None else hidden_size
    rows = len(order) * hidden
    shapes = {"W": (rows, given["W"].shape[2]), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for role, weight in given.items():
        if weight.shape != (count, *shapes[role]):
            raise ValueError(
                f"{role} has shape {tuple(weight.shape)}, where its direction and hidden_size={hidden} "
                f"need {(count, *shapes[role])}"
            )
    stacked = {"weight_ih": given["W"], "weight_hh": given["R"]}
    if "B" in given:
        stacked |= {"bias_ih": given["B"][:, :rows], "bias_hh": given["B"][:, rows:]}
    if "P" in given:
        stacked["weight_ch"] = given["P"]
    return [
        {
            stem: in_our_order(w[d], PEEPHOLE_ORDER if stem == "weight_ch" else order)
            for stem, w in stacked.items()
        }
        for d in range(count)
    ]


def _couple_gates(weights: dict[str, Tensor]) -> None:
    """input_forget makes f = 1 - i, which is gate(-a) for i = gate(a). Each weight starts with i, then f."""
    hidden = weights["weight_hh"].shape[1]
    for weight in weights.values():
        weight[hidden : 2 * hidden] = -weight[:hidden]


def _stored_arguments(
    family: str,
    inputs: dict[str, str],
    scope: "Scope",
    directions: list[dict[str, Tensor]],
    batch_first: bool,
) -> dict[str, Tensor]:
    """The lengths and the initial state, where the model holds them and they are not our defaults."""
    roles = ("initial_h", "initial_c") if family == "LSTM" else ("initial_h",)
    fixed = {
        role: scope.constant(inputs[role])
        for role in (*roles, "sequence_lens")
        if role in inputs and not scope.varies(inputs[role])
    }
    stored = {}
    if "sequence_lens" in fixed:
        stored["sequence_lens"] = torch.from_numpy(fixed.pop("sequence_lens").astype(np.int64))
    if any(part.any() for part in fixed.values()):
        state = {role: to_tensor(part, role) for role, part in fixed.items()}
        count, hidden = len(directions), directions[0]["weight_hh"].shape[1]
        for role, part in state.items():
            if part.dim() != 3 or (part.shape[batch_first], part.shape[2]) != (count, hidden):
                raise ValueError(f"{role} has shape {tuple(part.shape)}, which does not go with its weights")
        zeros = torch.zeros_like(next(iter(state.values())))
        stored |= {role: state.get(role, zeros).transpose(0, int(batch_first)).contiguous() for role in roles}
    return stored
