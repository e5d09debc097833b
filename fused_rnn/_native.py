"""Loads the CPU extension, which defines the ops, and wraps what it offers besides them."""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch  # first: the extension links against torch's libraries

# A checkout hides the installed package from a Python started in it, but has no kernels of its own.
if not importlib.util.find_spec("fused_rnn._C"):
    package = sys.modules["fused_rnn"]
    package.__path__ = pkgutil.extend_path(package.__path__, "fused_rnn")
try:
    import fused_rnn._C as _C
except ModuleNotFoundError as error:
    raise ImportError("fused_rnn's kernels are not built: run `pip install .` in the checkout") from error

DTYPES = {getattr(torch, name): dtype for name, dtype in _C.DType.__members__.items()}
_ALL_INSTRUCTION_SETS = ["avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "sdot", "portable"]


def instruction_sets() -> list[str]:
    """The instruction sets that this machine runs and FUSED_RNN_ISA allows, best first."""
    cap = os.environ.get("FUSED_RNN_ISA") or _ALL_INSTRUCTION_SETS[0]
    if cap not in _ALL_INSTRUCTION_SETS:
        raise ValueError(f"FUSED_RNN_ISA is {cap!r}, but must be one of {', '.join(_ALL_INSTRUCTION_SETS)}")
    allowed = _ALL_INSTRUCTION_SETS[_ALL_INSTRUCTION_SETS.index(cap) :]
    return [name for name in _C.instruction_sets() if name in allowed]


_overrides: dict[str, Any] = {"instruction_set": instruction_sets()[0]}


def active_instruction_set() -> str:
    return _overrides["instruction_set"]


def _apply_overrides() -> None:
    fields = (
        "direction_teams",
        "row_teams",
        "unit_slices",
        "packed",
        "chunk_steps",
        "block_rows",
        "wavefront_threads",
        "narrow",
        "across_batch",
    )
    available, name = _C.instruction_sets(), active_instruction_set()
    if name not in available:
        raise ValueError(f"this machine runs {', '.join(available)}, but not {name!r}")
    _C.set_overrides(available.index(name), *map(_overrides.get, fields))


_apply_overrides()


@contextmanager
def force_plan(
    instruction_set: str | None = None,
    direction_teams: int | None = None,
    row_teams: int | None = None,
    unit_slices: int | None = None,
    packed: bool | None = None,
    chunk_steps: int | None = None,
    block_rows: int | None = None,
    wavefront_threads: int | None = None,
    narrow: bool | None = None,
    across_batch: bool | None = None,
) -> Iterator[None]:
    """Overrides fields of csrc/cpu/plan/plan.h's Plan, in every thread. For tests and tuning."""
    given = {name: value for name, value in locals().items() if value is not None}
    before = dict(_overrides)
    try:
        _overrides.update(given)
        _apply_overrides()
        yield
    finally:
        _overrides.clear()
        _overrides.update(before)
        _apply_overrides()


def spec_of(cell: int, flags: int, dtype: torch.dtype, inputs: int, outputs: int, hidden: int) -> _C.Spec:
    return _C.Spec(cell, flags, DTYPES[dtype], inputs, hidden, outputs)


def peak_flops(dtype: torch.dtype, threads: int) -> float:
    """FLOP/s of multiply-adds on registers alone."""
    return _C.peak_flops(DTYPES[dtype], threads)


def read_bandwidth(size: int, threads: int) -> float:
    """Bytes per second when `threads` threads each re-read their part of `size` bytes."""
    return _C.read_bandwidth(size, threads)
