"""Loads the CUDA extension under a CUDA build of torch, and wraps its planner."""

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
    if importlib.util.find_spec(_NAME) is None:
        note = Path(_native._C.__file__).with_name("_why_no_cuda.txt")  # setup.py's
        cause = f"At install time: {note.read_text(encoding='utf-8')} " if note.exists() else ""
        return None, f"this build has no CUDA kernels. {cause}{_REBUILD}"
    if torch.version.cuda is None:
        return None, "the CUDA kernels are built, but this torch has no CUDA"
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
    """Uses one of SCHEDULES, or the "fastest", in every thread and wherever it can run the layer."""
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


def why_unusable(device: torch.device) -> str:
    return _absence


def status() -> str:
    if extension is None:
        return _absence
    extension.find_symbols()
    cards = sorted({torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())})
    return f"built for {extension.build}; {_schedule} schedule; {', '.join(cards) or 'no GPU found'}"


_allow(os.environ.get("FUSED_RNN_CUDA_SCHEDULE") or "default")
