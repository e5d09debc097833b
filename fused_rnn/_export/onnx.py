"""A stack as standard ONNX LSTM, GRU and RNN nodes, one for each layer, for both of torch's exporters."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, reference
from .._ops import schema
from .._ops.call import Call, in_slots
from .._ops.masking import run_compacted
from .._ops.options import options_in
from . import initializers


class _Node(NamedTuple):
    gate_order: tuple[int, ...]  # ONNX's gates as indices into ours
    linear_before_reset: int | None = None
    activation: str | None = None


NODES = {
    "lstm": _Node((0, 3, 1, 2)),
    "gru": _Node((1, 0, 2), linear_before_reset=1),
    "gru_reset_before": _Node((1, 0, 2), linear_before_reset=0),
    "rnn_tanh": _Node((0,), activation="Tanh"),
    "rnn_relu": _Node((0,), activation="Relu"),
}
PEEPHOLE_ORDER = (0, 2, 1)


@_torch.constant_when_compiled
def is_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def run_stack(call: Call) -> Sequence[Tensor]:
    cell = schema.CELLS[call.cell]
    if cell.name not in NODES:
        raise ValueError(f"ONNX has no operator for the {cell.family}")
    lacking = ["proj_size"] if call.flags & schema.PROJECTION else []
    lacking += [name for name in options_in(call) if name not in ("peephole", "lengths")]
    if call.batch_sizes is not None:
        lacking.append("a PackedSequence (pass padded input and `lengths`)")
    if call.flags & schema.SINGLE_STEP:
        # One step has no loop, so plain operators can express what the nodes cannot.
        return reference._stack(call) if lacking else [state[0] for state in _layers(call.as_sequence())[1:]]
    if lacking:
        listed = ", ".join(lacking).replace("recurrent_dropout", "recurrent_dropout in training mode")
        raise ValueError(f"ONNX's {cell.family} operator cannot express {listed}")
    return run_compacted(_layers, call)


def _layers(call: Call) -> list[Tensor]:
    output, states = call.input, []
    for index in range(call.layers()):
        layer = call.layer(index, output)
        by_direction, *state = _node(layer)  # (T, D, B, H)
        output = by_direction.transpose(1, 2).flatten(2)
        if call.lengths is not None:
            # ONNX Runtime zeroes the final state of an empty row, which must keep its initial one.
            empty = (call.lengths == 0).unsqueeze(1)
            pairs = zip(state, in_slots(layer.state), strict=False)
            state = [
                final if initial is None else torch.where(empty, initial, final) for final, initial in pairs
            ]
        states.append(state)
    return [output, *(torch.cat(parts) for parts in zip(*states, strict=True))]


def _node(layer: Call) -> Sequence[Tensor]:
    cell, directions, hidden_size = schema.CELLS[layer.cell], layer.directions(), int(layer.sizes().hidden)
    node = NODES[cell.name]

    def stacked(stem: str, order: Sequence[int] = node.gate_order) -> Tensor:
        rows = [
            [w[stem][i * hidden_size : (i + 1) * hidden_size] for i in order] for w in layer.named_weights()
        ]
        return torch.stack([torch.cat(gates) for gates in rows])

    inputs = [
        layer.input,
        stacked("weight_ih"),
        stacked("weight_hh"),
        torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if layer.flags & schema.BIAS else None,
        None if layer.lengths is None else layer.lengths.int(),
        *in_slots(layer.state),
        stacked("weight_ch", PEEPHOLE_ORDER) if layer.flags & schema.PEEPHOLES else None,
    ]
    while inputs[-1] is None:
        inputs.pop()
    attributes: dict[str, Any] = {
        "hidden_size": hidden_size,
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if node.linear_before_reset is not None:
        attributes["linear_before_reset"] = node.linear_before_reset
    if node.activation:
        attributes["activations"] = [node.activation] * directions

    if torch.jit.is_tracing():
        return _TracedNode.apply(layer, attributes, *inputs)
    steps, batch = layer.input.shape[:2]
    shapes: list[tuple[int, ...]] = [(steps, directions, batch, hidden_size)]
    shapes += [(directions, batch, hidden_size)] * cell.states
    dtypes = [layer.input.dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(
        cell.family, inputs, attributes, dtypes=dtypes, shapes=shapes, metadata_props=initializers.mark()
    )


class _TracedNode(torch.autograd.Function):
    """The node for the legacy exporter, which runs the model and so needs true values too."""

    @staticmethod
    def forward(
        ctx: Any, layer: Call, attributes: dict[str, Any], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        with _torch.jit_tracing_paused():
            output, *state = reference._stack(layer)
            output = output.unflatten(2, (layer.directions(), -1)).transpose(1, 2)
        return tuple(result.clone() for result in (output, *state))  # the tracer must see each result made

    @staticmethod
    def symbolic(graph: Any, layer: Call, attributes: dict[str, Any], *inputs: Any) -> Any:
        from torch.onnx.symbolic_opset9 import unused

        cell = schema.CELLS[layer.cell]
        typed = {
            f"{name}_{'i' if isinstance(value, int) else 's'}": value for name, value in attributes.items()
        }
        values = [unused(graph) if value is None else value for value in inputs]
        return graph.op(cell.family, *values, **typed, outputs=1 + cell.states)
