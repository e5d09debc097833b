"""Makes the weights of our ONNX nodes initializers, which quantizers and some runtimes insist on.

The default exporter never shows us a weight's values, so the graph has to reorder the gates. Its optimizer
then folds that only for tensors of up to 8,192 elements. This adds a rule to it, for our nodes alone.
"""

import contextlib
import functools
import hashlib
from typing import Any

import numpy as np

from .. import _torch

_MARK = "fused_rnn.fold_weights"
_WEIGHTS = {1: "W", 2: "R", 3: "B", 7: "P"}  # by their place among a node's inputs


@_torch.constant_when_compiled
def mark() -> dict[str, str]:
    """The metadata of a node whose weights are to be folded."""
    return {_MARK: "1"} if _add_rule() else {}


@functools.cache
def _add_rule() -> bool:
    try:
        from onnxscript.optimizer._constant_folding import register  # there is no public way
    except ImportError:
        return False  # the file is as right with its weights computed
    for operator in ("LSTM", "GRU", "RNN"):
        register(operator)(_fold_weights)
    return True


def _fold_weights(node: Any, *_: Any) -> None:
    from onnxscript import ir

    for index, value in enumerate(node.inputs if _MARK in node.metadata_props else ()):
        if index not in _WEIGHTS or value is None or value.const_value is not None:
            continue
        if (array := _constant(value, {})) is None:
            continue
        # Named by its content, so that a cell in an unrolled loop is stored once.
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        name = f"{node.op_type}.{_WEIGHTS[index]}.{digest[:16]}"
        if name not in node.graph.initializers:
            tensor = ir.tensor(array, name=name)
            node.graph.register_initializer(
                ir.Value(
                    name=name,
                    shape=ir.Shape(array.shape),
                    type=ir.TensorType(tensor.dtype),
                    const_value=tensor,
                )
            )
        node.replace_input_with(index, node.graph.initializers[name])


def _constant(value: Any, known: dict[Any, np.ndarray | None]) -> np.ndarray | None:
    """None where it depends on the model's inputs, or cannot be computed."""
    from onnxscript import ir

    from .onnx_graph import evaluate, is_repeatable

    if value.is_graph_input() or (value.const_value is None and value.producer() is None):
        return None
    if value.const_value is not None:
        return value.const_value.numpy()
    if value not in known:
        known[value], maker, inputs = None, ir.serde.serialize_node(value.producer()), {}
        for given in filter(None, value.producer().inputs):
            if (array := _constant(given, known)) is None:
                return None
            inputs[given.name] = array
        if is_repeatable(maker):
            with contextlib.suppress(ValueError):
                known[value] = evaluate(maker, value.name, inputs, value.producer().graph.opset_imports)
    return known[value]
