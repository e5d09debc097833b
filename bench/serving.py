"""A Stream with many clients: the cost of stepping a few of its rows, and the memory that it holds."""

import copy
import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

import fused_rnn
from bench.cases import Case
from bench.results import Row
from bench.speed import Settings
from bench.timing import median_seconds
from bench.workloads import Workload

COPIES = 8
HOLDERS = ("float32 Stream", f"{COPIES} copies", "int8 Stream", "quantized layer")


def measure(case: Case, settings: Settings) -> Row:
    """The baseline of a holder is the float32 weights' size, and that of `rows` a Stream of so many rows."""
    if case.variant in HOLDERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            held = process.submit(_held_bytes, case, settings.threads).result()
        return Row(case, held / 1e6, baseline=4 * case.weights / 1e6, unit="MB")
    torch.set_num_threads(settings.threads)
    work = Workload(case, "cpu")
    stream, frame = fused_rnn.Stream(work.layer, 8 * case.batch), work.input[0].numpy()
    rows = torch.randperm(8 * case.batch)[: case.batch].tolist()
    times = median_seconds({"ours": lambda: stream(frame, rows), "baseline": work.ours()}, settings.seconds)
    return Row(case, 1e6 * times["ours"], baseline=1e6 * times["baseline"])


def _held_bytes(case: Case, threads: int) -> int:
    """How far the resident set has risen once each has run a frame."""
    torch.set_num_threads(threads)
    work = Workload(replace(case, variant=""), "cpu")

    def make() -> list[object]:
        if case.variant == "quantized layer":
            holders = [fused_rnn.quantize(copy.deepcopy(work.layer))]
        else:
            holders = [fused_rnn.Stream(work.layer, 1, "int8" if "int8" in case.variant else "float32")]
            holders += [copy.copy(holders[0]) for _ in range(COPIES - 1) if "copies" in case.variant]
        for holder in holders:
            holder(work.input)
        return holders

    kept = [make()]  # loads the code and starts the threads
    before = _resident()
    kept.append(make())
    return max(_resident() - before, 4096)


def _resident() -> int:
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc keeps what has been freed
    return 1024 * int(re.findall(r"Anonymous:\s*(\d+) kB", Path("/proc/self/smaps_rollup").read_text())[0])
