"""The opt-in precisions, each with its error against float64 beside its time."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import fused_rnn
from bench import runtimes
from bench.cases import Case
from bench.loops import parts, whole
from bench.onnx_graph import onnx_model
from bench.results import Row
from bench.speed import Settings, WrongResult
from bench.timing import Call, fastest, median_seconds
from bench.workloads import Workload

# A guard against timing the wrong work. The tests hold the tight bounds.
_LARGEST_ERROR = {"tf32": 3e-3, "bf16": 3e-2, "int8": 0.1}


def measure_switch(case: Case, settings: Settings) -> Row:
    """The variant is the switch's value. The baseline is our float32; torch.nn gets the better of both."""
    torch.set_num_threads(settings.threads)
    with torch.inference_mode(not case.training):
        work = Workload(case, "cpu")
        plain, theirs = work.ours(), work.torch_nn()
        calls = {"ours": _switched(plain, case.variant), "baseline": _switched(plain, "ieee")}
        if "torch" in settings.peers:
            ways = [_switched(theirs, precision) for precision in ("ieee", case.variant)]
            calls["torch"] = fastest(ways, settings.seconds / 10)
        return _checked_row(work, calls, settings)


def _switched(call: Call, precision: str) -> Call:
    def switched() -> object:
        switch = torch.backends.mkldnn.rnn
        before, switch.fp32_precision = switch.fp32_precision, precision
        try:
            return call()
        finally:
            switch.fp32_precision = before

    return switched


def measure_int8(case: Case, settings: Settings) -> Row:
    """A quantized layer or an int8 Stream, against the peers' dynamic quantization and our float32."""
    torch.set_num_threads(settings.threads)
    with torch.inference_mode():
        work = Workload(case, "cpu")
        if case.mode == "stream":
            stream, frame = fused_rnn.Stream(work.layer, case.batch, "int8"), work.input[0].numpy()
            calls: dict[str, Call] = {"ours": lambda: stream(frame)}
        else:
            layer = fused_rnn.quantize(copy.deepcopy(work.layer))
            calls = {"ours": lambda: layer(work.input, work.state)[0]}
        calls["baseline"] = work.ours()
        if "torch" in settings.peers:
            calls["torch"] = _torch_int8(work)
        ways = []
        if "onnxruntime" in settings.peers and case.cell == "lstm":  # it has no int8 GRU
            model = _onnx_int8(work.torch_layer, case)
            ways = list(
                runtimes.onnxruntime_ways(case, work.torch_layer, model, work.input.numpy(), settings.threads)
            )
            calls["onnxruntime"] = ways[0]
        return _checked_row(work, calls, settings, ways)


def _torch_int8(work: Workload) -> Call:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(work.torch_layer), {nn.LSTM, nn.GRU})[0]
    state = work.state

    def call() -> Tensor:
        nonlocal state
        output, final = layer(work.input, state)
        state = final if work.case.mode == "stream" else state
        return output

    return call


def _onnx_int8(layer: nn.RNNBase, case: Case) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        given.write_bytes(onnx_model(layer, case.steps, case.batch, state=case.mode == "stream"))
        logging.disable(logging.WARNING)  # its advice is for other operators
        try:
            quantize_dynamic(given, made)
        finally:
            logging.disable(logging.NOTSET)
        return made.read_bytes()


def _checked_row(
    work: Workload, calls: dict[str, Call], settings: Settings, onnx_ways: Sequence[Call] = ()
) -> Row:
    """An error is the worst of the output's and each gradient's, in a call's first run."""
    case, exact = work.case, _in_float64(work)
    errors = {name: _error(call(), exact) for name, call in calls.items() if name != "baseline"}
    for name, error in errors.items():
        if not error <= _LARGEST_ERROR[case.variant] * (1 if name == "ours" else 5):
            raise WrongResult(f"{case}: {name} differs from float64 by {error:.1e}")
    if onnx_ways:
        calls["onnxruntime"] = fastest(onnx_ways, settings.seconds / 10)
    # The turn after torch's faults the heap in again, which would skew ours against the baseline.
    turns = {"refill": calls["baseline"]} | calls if case.training else calls
    times = {name: 1e6 * seconds for name, seconds in median_seconds(turns, settings.seconds).items()}
    times.pop("refill", None)
    return Row(case, ours=times.pop("ours"), baseline=times.pop("baseline"), peers=times, errors=errors)


def _in_float64(work: Workload) -> list[Tensor]:
    layer, input = copy.deepcopy(work.layer).double(), work.input.detach().double()
    state = None if work.state is None else whole([part.double() for part in parts(work.state)])
    output = layer(input.requires_grad_(work.case.training), state)[0]
    if work.gradient is None:
        return [output]
    return [output, *torch.autograd.grad(output, [input, *layer.parameters()], work.gradient.double())]


def _error(results: object, exact: list[Tensor]) -> float:
    pairs = zip(map(torch.as_tensor, parts(results)), exact, strict=True)
    return max(((got.flatten() - wanted.flatten()).norm() / wanted.norm()).item() for got, wanted in pairs)
