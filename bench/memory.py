"""Peak memory of one call: how far it raises the resident set (Linux), or the GPU allocator's total."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from bench.cases import Case
from bench.results import Row
from bench.speed import Settings
from bench.workloads import Workload


def measure(case: Case, settings: Settings) -> Row:
    """The peer is the plain torch.nn layer. In inference the baseline is the output's size."""
    plain = replace(case, variant="")
    peers = {"torch": peak_megabytes(plain, settings, ours=False)} if "torch" in settings.peers else {}
    output = case.steps * case.batch * case.directions * case.hidden * case.torch_dtype.itemsize / 1e6
    return Row(case, peak_megabytes(case, settings), peers, None if case.training else output, unit="MB")


def peak_megabytes(case: Case, settings: Settings, ours: bool = True) -> float:
    """In a new process, since an allocator that holds freed memory would hide the peak."""
    context = multiprocessing.get_context("spawn" if settings.device == "cuda" else "forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_peak_bytes, case, settings, ours).result() / 1e6


def _peak_bytes(case: Case, settings: Settings, ours: bool) -> int:
    torch.set_num_threads(settings.threads)
    with torch.inference_mode(not case.training):
        works = [Workload(size, settings.device) for size in (replace(case, steps=2), case)]
        warm_up, call = (work.ours() if ours else work.torch_nn() for work in works)
        warm_up()  # loads the code and starts the threads
        if settings.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call()
            return torch.cuda.max_memory_allocated() - before
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident_peak()
        call()
        return max(_resident_peak() - before, 4096)  # the resolution is a page


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
