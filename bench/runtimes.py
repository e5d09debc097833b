"""ONNX Runtime and OpenVINO at their quickest: static shapes, packed weights, buffers bound in advance.

Each function gives several ways to make one call, which returns the output; the quickest is the peer.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from bench.cases import Case
from bench.onnx_graph import onnx_model, state_names
from bench.timing import Call


def onnxruntime_session(model: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_calls(case: Case, layer: nn.RNNBase, x: np.ndarray, threads: int) -> Iterator[Call]:
    model = onnx_model(layer, case.steps, case.batch, state=case.mode == "stream")
    return onnxruntime_ways(case, layer, model, x, threads)


def onnxruntime_ways(
    case: Case, layer: nn.RNNBase, model: bytes, x: np.ndarray, threads: int
) -> Iterator[Call]:
    for count in _thread_counts(case, threads):
        session = onnxruntime_session(model, count)
        if case.mode == "stream":
            yield _fed_frame(session, state_names(layer), x)
            yield _bound_frame(session, state_names(layer), x)
        else:
            yield _bound_sequence(session, x)


def openvino_calls(case: Case, layer: nn.RNNBase, x: np.ndarray, threads: int) -> Iterator[Call]:
    import openvino

    core = openvino.Core()
    model = core.read_model(onnx_model(layer, case.steps, case.batch))
    for count in _thread_counts(case, threads):
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": count,
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[case.dtype],
        }
        yield _request(core.compile_model(model, "CPU", settings).create_infer_request(), x)


def _thread_counts(case: Case, threads: int) -> list[int]:
    """Our planner uses fewer threads on little work, so the runtimes may too."""
    return sorted({threads, 1}) if case.flops / case.steps < 3e6 else [threads]


def _request(request: Any, x: np.ndarray) -> Call:
    request.get_input_tensor().data[:] = x
    y = request.get_output_tensor(0).data
    infer = super(type(request), request).infer  # the Python wrapper spends tens of microseconds

    def call() -> np.ndarray:
        infer({}, True, False)  # no new inputs, shared outputs, no strings to decode
        return y

    return call


def _zero_outputs(session: Any) -> dict[str, np.ndarray]:
    return {output.name: np.zeros(output.shape, np.float32) for output in session.get_outputs()}


def _binding(session: Any, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> Any:
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.arrays = (inputs, outputs)  # it holds their addresses only
    return binding


def _bound_sequence(session: Any, x: np.ndarray) -> Call:
    outputs = _zero_outputs(session)
    binding = _binding(session, {"x": x}, outputs)

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return outputs["y"]

    return call


def _fed_frame(session: Any, states: list[str], frame: np.ndarray) -> Call:
    outputs = _zero_outputs(session)
    names = list(outputs)
    feed = {name: outputs[f"{name}_n"] for name in states}

    def call() -> np.ndarray:
        feed["x"] = frame
        y, *state = session.run(names, feed)
        feed.update(zip(states, state, strict=True))
        return y

    return call


def _bound_frame(session: Any, states: list[str], frame: np.ndarray) -> Call:
    """Two sets of buffers take turns as the old state and the new. Like Stream, it takes and gives arrays."""
    x = np.empty_like(frame)
    sides = [_zero_outputs(session), _zero_outputs(session)]
    turns = itertools.cycle(
        (_binding(session, {"x": x} | {name: old[f"{name}_n"] for name in states}, new), new["y"])
        for old, new in (sides, sides[::-1])
    )

    def call() -> np.ndarray:
        binding, y = next(turns)
        x[...] = frame
        session.run_with_iobinding(binding)
        return y.copy()

    return call
