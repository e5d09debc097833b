"""Walks an ONNX model, and finds the values that do not depend on its inputs."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Optional

import numpy as np
import onnx
from onnx import external_data_helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def load(model: Any) -> onnx.ModelProto:
    if isinstance(model, str | os.PathLike):
        model = onnx.load(model)
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected a path or an onnx.ModelProto, got {type(model).__name__}")
    return inliner.inline_local_functions(model) if model.functions else model


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value))
        return value.decode() if isinstance(value, bytes) else value

    return {given.name: decoded(onnx.helper.get_attribute_value(given)) for given in node.attribute}


def walk(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, "Scope"]]:
    """Every node, in subgraphs too, with the names that it can see."""
    return Scope(model.graph, None, {opset.domain: opset.version for opset in model.opset_import}).nodes()


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def is_repeatable(node: onnx.NodeProto) -> bool:
    """Its outputs follow from its listed inputs alone."""
    return not (_subgraphs(node) or node.op_type.startswith(_RANDOM))


def evaluate(
    node: onnx.NodeProto, name: str, inputs: dict[str, np.ndarray], opsets: Mapping[str, int]
) -> np.ndarray:
    """The node's output of that name."""
    opsets = dict(opsets)
    if node.op_type == "DequantizeLinear" and is_standard(node):
        opsets[""] = max(opsets.get("", 0), 19)  # the first that onnx evaluates; it extends the others
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], name, list(map(untyped, inputs)), [untyped(name)])
    try:
        results: Any = ReferenceEvaluator(graph, opsets=opsets).run([name], inputs)
    except Exception as error:  # its operators raise what they please
        raise ValueError(
            f"{name!r} comes from a {node.op_type} that onnx cannot evaluate: {error}"
        ) from error
    return np.asarray(results[0])


class Scope:
    def __init__(self, graph: onnx.GraphProto, outer: Optional["Scope"], opsets: dict[str, int]) -> None:
        self._graph, self._outer, self._opsets = graph, outer, opsets
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output if name}
        # What is known to vary. Old files list their initializers among the inputs too.
        self._varying = {value.name for value in graph.input} - self._initializers.keys()
        self._varying |= {tensor.values.name for tensor in graph.sparse_initializer}
        for node in graph.node:  # they are sorted, so no recursion follows a deep graph
            if not is_repeatable(node) or any(map(self.varies, node.input)):
                self._varying.update(filter(None, node.output))

    def nodes(self) -> Iterator[tuple[onnx.NodeProto, "Scope"]]:
        for node in self._graph.node:
            yield node, self
            for graph in _subgraphs(node):
                yield from Scope(graph, self, self._opsets).nodes()

    def _is_outer(self, name: str) -> bool:
        return not (name in self._varying or name in self._initializers or name in self._makers)

    def varies(self, name: str) -> bool:
        return self._outer.varies(name) if self._outer and self._is_outer(name) else name in self._varying

    def constant(self, name: str) -> np.ndarray:
        """For a name that does not vary. Exporters slice, reorder and dequantize weights in the graph."""
        if name in self._initializers:
            tensor = self._initializers[name]
            if external_data_helper.uses_external_data(tensor):
                raise ValueError(f"{name!r} is in external data that was not loaded: pass the model's path")
            return numpy_helper.to_array(tensor)
        if name in self._makers:
            node = self._makers[name]
            inputs = {given: self.constant(given) for given in node.input if given}
            return evaluate(node, name, inputs, self._opsets)
        if self._outer is None:
            raise ValueError(f"the graph does not define {name!r}")
        return self._outer.constant(name)
