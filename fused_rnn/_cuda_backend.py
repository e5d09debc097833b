"""Loads the CUDA extension under a CUDA build of torch, and says what it can do on each device."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch

from . import _native  # first: it defines the ops that the extension implements

SCHEDULES = ("stepwise", "tiled", "block", "cluster", "grid")
_NAME = f"{__package__}._C_cuda"
_REBUILD = (
    "Reinstall from source with `FUSED_RNN_CUDA=1 pip install --no-cache-dir --force-reinstall --no-deps .`, "
    "which finds or fetches nvcc, or says why it cannot"
)


def _load() -> tuple[Any, str]:
    """The extension, or None and why."""
    if torch.version.hip is not None:
        return None, "this torch is built for ROCm, and the GPU kernels are only for NVIDIA's cards"
    if importlib.util.find_spec(_NAME) is None:
        note = Path(_native._C.__file__).with_name("_why_no_cuda.txt")  # setup.py's
        cause = f"At install time: {note.read_text(encoding='utf-8')} " if note.exists() else ""
        return None, f"this build has no CUDA kernels. {cause}{_REBUILD}"
    if torch.version.cuda is None:
        return None, "the CUDA kernels are built, but this torch has no CUDA. Install one that has"
    try:
        return importlib.import_module(_NAME), ""
    except ImportError as error:
        return None, f"the CUDA kernels did not load ({error}). {_REBUILD}"


extension, _absence = _load()
_schedule = "default"


def _refuse(*_arguments: Any, **_named: Any) -> NoReturn:
    raise RuntimeError(f"fused_rnn was given a CUDA tensor, but {_absence}")


def _allow(schedule: str) -> None:
    global _schedule
    if extension is not None:
        extension.allow_schedules(schedule)
    _schedule = schedule


@contextmanager
def force_schedule(schedule: str) -> Iterator[None]:
    """Uses only one of SCHEDULES, or by "default" all, in every thread and wherever it can run the layer."""
    before = _schedule
    _allow(schedule)
    try:
        yield
    finally:
        _allow(before)


def plan(spec: _native._C.Spec, steps: int, batch: int, flags: int, backward: bool, device: int) -> str:
    """One pass's schedule, then a colon, its sizes and the reason for it."""
    if extension is None:
        _refuse()
    return extension.plan(spec, steps, batch, flags, backward, device)


def verdict(schedule: str, device: int) -> tuple[int, str]:
    """How many proofs the schedule has passed on the device so far, and its first failure, if any."""
    return extension.verdict(device, SCHEDULES.index(schedule))


def why_unusable(device: torch.device) -> str:
    """Empty if the kernels serve this CUDA device. Otherwise the reason, and how to get them.

    The answer changes only when `stepwise` fails a proof. The op that made that proof has raised.
    """
    if extension is None:
        return _absence
    if not torch.cuda.is_available():  # the tensor is a fake one, in a graph that is to run elsewhere
        return ""
    index = torch.cuda.current_device() if device.index is None else device.index
    return _mismatch(index) or verdict("stepwise", index)[1]


@functools.cache
def _mismatch(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        return f"the CUDA kernels need sm_75 (Turing) or later, but cuda:{device} is sm_{major}{minor}"
    try:
        extension.find_symbols()
    except RuntimeError as error:
        return f"{str(error).removeprefix('fused_rnn: ')}. Install a torch wheel from pytorch.org or PyPI"
    reason = extension.mismatch(device)
    return reason and f"{reason}. On this machine, with TORCH_CUDA_ARCH_LIST unset: {_REBUILD}"


def status() -> str:
    if extension is None:
        return _absence
    cards = sorted({torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())})
    return f"built for {extension.build}; {_schedule} schedule; {', '.join(cards) or 'no GPU found'}"


_allow(os.environ.get("FUSED_RNN_CUDA_SCHEDULE") or "default")
