"""Checks one case's results, then times it against its peers."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from bench import limits, runtimes
from bench.cases import Case
from bench.loops import parts
from bench.results import Row, usable_cores
from bench.timing import Call, fastest, median_seconds
from bench.workloads import RANDOM_OPTIONS, Workload

RUNTIMES = {"onnxruntime": runtimes.onnxruntime_calls, "openvino": runtimes.openvino_calls}
PEERS = ("torch", *RUNTIMES)
ALL_PEERS = (*PEERS, "jax")


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    seconds: float  # for each contender in each case
    peers: tuple[str, ...]


class WrongResult(Exception):
    """Two contenders disagree, so their times mean nothing."""


def measure(case: Case, settings: Settings, baseline: Case | None = None, repeats: int = 1) -> Row:
    """The baseline is our own time for `repeats` calls of another case."""
    torch.set_num_threads(4 * usable_cores() if case.variant == "oversubscribed" else settings.threads)
    # Around all the calls, and not in inference mode, so that torch.nn casts its weights only once.
    cast = case.variant == "autocast"
    with (
        torch.autocast(settings.device, enabled=cast),
        _onednn_if_it_has_bfloat16() if cast else contextlib.nullcontext(),
        torch.no_grad() if cast else torch.inference_mode(not case.training),
    ):
        calls = _checked_calls(Workload(case, settings.device), settings)
        if baseline:
            calls["baseline"] = Workload(baseline, settings.device).ours()
            calls["baseline"]()
        with _busy_core() if case.variant == "busy_core" else contextlib.nullcontext():
            times = median_seconds(calls, settings.seconds, settings.device)
    microseconds = {name: 1e6 * seconds for name, seconds in times.items()}
    return Row(
        case,
        ours=microseconds.pop("ours"),
        baseline=repeats * microseconds.pop("baseline") if baseline else None,
        peers=microseconds,
        limit=None if cast else 1e6 * limits.least_seconds(case, settings.device, settings.threads),
    )


@contextlib.contextmanager
def _onednn_if_it_has_bfloat16() -> Iterator[None]:
    """Under autocast nn.LSTM picks oneDNN for float32, and raises if the processor lacks bfloat16."""
    onednn = torch.backends.mkldnn
    before = onednn.enabled
    onednn.enabled = before and onednn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    try:
        yield
    finally:
        onednn.enabled = before


def _checked_calls(work: Workload, settings: Settings) -> dict[str, Call]:
    case = work.case
    calls = {"ours": work.ours()}
    # A user's loop draws other masks; the reference draws ours.
    expected = _seeded(work.reference() if case.variant in RANDOM_OPTIONS else work.torch_nn())
    _check("ours", calls["ours"], expected, case, settings.device)
    if "torch" in settings.peers:
        calls["torch"] = work.torch_nn()
    for name, make_calls in RUNTIMES.items():
        if name in settings.peers and _can_run(name, case, settings.device):
            x = work.leaf.float().view(case.steps, case.batch, -1).numpy()
            ways = list(make_calls(case, work.torch_layer, x, settings.threads))
            for way in ways:
                _check(name, way, expected, case, settings.device)
            calls[name] = fastest(ways, settings.seconds / 10)
    return calls


def _can_run(runtime: str, case: Case, device: str) -> bool:
    dtypes = ("float32", "bfloat16") if runtime == "openvino" else ("float32",)
    return device == "cpu" and not case.training and case.dtype in dtypes


def _seeded(call: Call) -> list[torch.Tensor]:
    torch.manual_seed(1)
    return [torch.as_tensor(result).detach().flatten().float() for result in parts(call())]


def _check(name: str, call: Call, expected: list[torch.Tensor], case: Case, device: str) -> None:
    """A guard against timing the wrong work. The tests hold the tight bounds."""
    dtype = "bfloat16" if case.variant == "autocast" else case.dtype
    tolerance = {"bfloat16": 1e-1, "float16": 2e-2}.get(dtype, 2e-2 if device == "cuda" else 1e-3)
    for index, (result, wanted) in enumerate(zip(_seeded(call), expected, strict=True)):
        error = ((result - wanted).norm() / wanted.norm().clamp_min(1e-30)).item()
        if not error <= tolerance:
            what = f"gradient {index}" if index else "the output"
            raise WrongResult(f"{case}: {name} differs from PyTorch by {error:.1e} in {what}")


@contextlib.contextmanager
def _busy_core() -> Iterator[None]:
    spin = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def against_float32(case: Case, settings: Settings) -> Row:
    return measure(case, settings, replace(case, dtype="float32"))


def against_plain(case: Case, settings: Settings) -> Row:
    """The plain layer gets as many tokens as the case really has."""
    steps = round(sum(case.lengths) / case.batch)
    return measure(case, settings, replace(case, variant="", steps=steps))


def under_stress(case: Case, settings: Settings) -> Row:
    return (against_plain if case.variant == "denormal" else measure)(case, settings)
