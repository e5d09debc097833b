"""A stack as standard ONNX LSTM, GRU and RNN nodes, one for each layer, for both of torch's exporters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _modes, _schema, reference
from ._schema import Call

# ONNX's gates as indices into ours: i, o, f, c from i, f, g, o; and z, r, h from r, z, n.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}
_PEEPHOLE_ORDER = (0, 2, 1)


def inexpressible(call: Call) -> list[str]:
    """The call's options that ONNX's nodes lack."""
    present = {
        "proj_size": call.flags & _schema.PROJECTION,
        "layer_norm": call.flags & _schema.LAYER_NORM,
        "return_states": call.flags & _schema.RETURN_STATES,
        "reset": call.reset is not None,
        "zoneout": call.zoneout,
        "recurrent_dropout in training mode": call.dropout_mask is not None,
        "a PackedSequence (pass padded input and `lengths`)": call.batch_sizes is not None,
    }
    return [name for name, is_present in present.items() if is_present]


def run_stack(call: Call) -> list[Tensor]:
    if not _modes.is_jit_tracing():
        _checks.check_call(call)
    lacking = inexpressible(call)
    if call.flags & _schema.SINGLE_STEP:
        # One step has no loop, so plain operators can express what the nodes cannot.
        return reference._stack(call) if lacking else [state[0] for state in _layers(call.as_sequence())[1:]]
    if lacking:
        raise ValueError(f"ONNX's {_schema.FAMILY[call.cell]} operator cannot express {', '.join(lacking)}")
    return _layers(call)


def _layers(call: Call) -> list[Tensor]:
    output, states = call.input, []
    for index in range(call.layers()):
        layer = call.layer(index, output)
        by_direction, *state = _node(layer)  # (T, D, B, H)
        output = by_direction.transpose(1, 2).flatten(2)
        if call.lengths is not None:
            # ONNX Runtime zeroes the final state of an empty row, which must keep its initial one.
            empty = (call.lengths == 0).unsqueeze(1)
            initial = (layer.h0, layer.c0)
            state = [
                s if s0 is None else torch.where(empty, s0, s) for s, s0 in zip(state, initial, strict=False)
            ]
        states.append(state)
    return [output, *(torch.cat(parts) for parts in zip(*states, strict=True))]


def _node(layer: Call) -> Sequence[Tensor]:
    family, directions, hidden_size = _schema.FAMILY[layer.cell], layer.directions(), int(layer.hidden_size())

    def stacked(stem: str, order: Sequence[int] = _GATE_ORDER[family]) -> Tensor:
        rows = [
            [w[stem][i * hidden_size : (i + 1) * hidden_size] for i in order] for w in layer.named_weights()
        ]
        return torch.stack([torch.cat(gates) for gates in rows])

    inputs = [
        layer.input,
        stacked("weight_ih"),
        stacked("weight_hh"),
        torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if layer.flags & _schema.BIAS else None,
        None if layer.lengths is None else layer.lengths.int(),
        layer.h0,
        layer.c0,
        stacked("weight_ch", _PEEPHOLE_ORDER) if layer.flags & _schema.PEEPHOLES else None,
    ]
    while inputs[-1] is None:
        inputs.pop()
    attributes: dict[str, Any] = {
        "hidden_size": hidden_size,
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if family == "GRU":
        attributes["linear_before_reset"] = int(layer.cell == _schema.GRU)
    if family == "RNN":
        attributes["activations"] = ["Tanh" if layer.cell == _schema.RNN_TANH else "Relu"] * directions

    if _modes.is_jit_tracing():
        return _TracedNode.apply(layer, attributes, *inputs)
    steps, batch = layer.input.shape[:2]
    shapes: list[tuple[int, ...]] = [(steps, directions, batch, hidden_size)]
    shapes += [(directions, batch, hidden_size)] * (2 if family == "LSTM" else 1)
    dtypes = [layer.input.dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(family, inputs, attributes, dtypes=dtypes, shapes=shapes)


class _TracedNode(torch.autograd.Function):
    """The node for the legacy exporter, which runs the model and so needs true values too."""

    @staticmethod
    def forward(
        ctx: Any, layer: Call, attributes: dict[str, Any], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        with _modes.jit_tracing_paused():
            output, *state = reference._stack(layer)
            output = output.unflatten(2, (layer.directions(), -1)).transpose(1, 2)
        return tuple(result.clone() for result in (output, *state))  # the tracer must see each result made

    @staticmethod
    def symbolic(graph: Any, layer: Call, attributes: dict[str, Any], *inputs: Any) -> Any:
        from torch.onnx.symbolic_opset9 import unused

        family = _schema.FAMILY[layer.cell]
        typed = {
            f"{name}_{'i' if isinstance(value, int) else 's'}": value for name, value in attributes.items()
        }
        values = [unused(graph) if value is None else value for value in inputs]
        return graph.op(family, *values, **typed, outputs=3 if family == "LSTM" else 2)
