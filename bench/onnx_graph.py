"""A layer as the barest ONNX graph that computes it, written without any exporter."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from torch import nn

# Where each of ONNX's gates stands in torch's order
_GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
_PEEPHOLE_ORDER = [0, 2, 1]


def state_names(layer: nn.RNNBase) -> list[str]:
    """The graph's inputs for the initial state, (D, B, H) each. Its outputs for the final one add "_n"."""
    return [f"{part}{k}" for k in range(layer.num_layers) for part in ("hc" if layer.mode == "LSTM" else "h")]


def onnx_model(
    layer: nn.RNNBase, steps: int, batch: int, state: bool = False, lengths: bool = False
) -> bytes:
    """Takes "x" (T, B, I), and on request the state and "lengths". Gives "y" (T, B, D*H) and the state."""
    op = layer.mode.partition("_")[0]
    directions, hidden = 1 + layer.bidirectional, layer.hidden_size
    attributes = {"hidden_size": hidden, "direction": "bidirectional" if layer.bidirectional else "forward"}
    if op == "GRU":
        attributes["linear_before_reset"] = int(getattr(layer, "reset_after", True))

    constants = {"merged": np.array([steps, batch, directions * hidden]), "direction_axis": np.array([1])}
    nodes, x = [], "x"
    for k in range(layer.num_layers):
        weights = _weights(layer, k, _GATE_ORDER[op])
        constants |= weights
        states = [name for name in state_names(layer) if name[1:] == str(k)]
        arguments = [x, f"W{k}", f"R{k}", f"B{k}", "lengths" if lengths else ""]
        arguments += [name if state else "" for name in states] + [f"P{k}"] * (f"P{k}" in weights)
        nodes.append(helper.make_node(op, arguments, [f"Y{k}", *(f"{n}_n" for n in states)], **attributes))
        x = "y" if k == layer.num_layers - 1 else f"x{k + 1}"
        if layer.bidirectional:  # Y is (T, D, B, H)
            nodes.append(helper.make_node("Transpose", [f"Y{k}"], [f"Yt{k}"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [f"Yt{k}", "merged"], [x]))
        else:
            nodes.append(helper.make_node("Squeeze", [f"Y{k}", "direction_axis"], [x]))
    del constants["direction_axis" if layer.bidirectional else "merged"]

    def floats(name: str, *shape: int) -> object:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    inputs = [floats("x", steps, batch, layer.input_size)]
    inputs += [floats(name, directions, batch, hidden) for name in state_names(layer) if state]
    inputs += [helper.make_tensor_value_info("lengths", TensorProto.INT32, [batch])] * lengths
    outputs = [floats("y", steps, batch, directions * hidden)]
    outputs += [floats(f"{name}_n", directions, batch, hidden) for name in state_names(layer)]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "layer", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def _weights(layer: nn.RNNBase, k: int, gates: list[int]) -> dict[str, np.ndarray]:
    def stacked(name: str, order: list[int]) -> np.ndarray:
        directions = []
        for suffix in ["", "_reverse"][: 1 + layer.bidirectional]:
            blocks = np.split(getattr(layer, f"{name}_l{k}{suffix}").detach().float().numpy(), len(order))
            directions.append(np.concatenate([blocks[gate] for gate in order]))
        return np.stack(directions)

    weights = {
        f"W{k}": stacked("weight_ih", gates),
        f"R{k}": stacked("weight_hh", gates),
        f"B{k}": np.concatenate([stacked("bias_ih", gates), stacked("bias_hh", gates)], axis=1),
    }
    if hasattr(layer, f"weight_ch_l{k}"):
        weights[f"P{k}"] = stacked("weight_ch", _PEEPHOLE_ORDER)
    return weights
