"""The least time that this machine could take for a case."""

from functools import cache

import torch

from bench.cases import Case
from bench.timing import median_seconds
from fused_rnn import _native

_TRIES = 3  # noise only ever lowers a limit


def least_seconds(case: Case, device: str, threads: int) -> float:
    """Set by arithmetic, or at batch 1 on the CPU by re-reading the weights, if that takes longer."""
    arithmetic = case.flops / peak_flops(case.torch_dtype, device, threads)
    if case.batch > 1 or device != "cpu":
        return arithmetic
    if case.steps == 1:  # training reads every weight twice and writes its gradient
        elements, passes = case.weights, 3 if case.training else 1
    else:  # the input's product can be hoisted, which leaves one layer's W_hh for each step
        elements, passes = case.recurrent_weights, case.steps * case.layers * (2 if case.training else 1)
    size = elements * case.torch_dtype.itemsize
    return max(arithmetic, passes * size / _bandwidth(size, threads))


@cache
def peak_flops(dtype: torch.dtype, device: str, threads: int) -> float:
    if device == "cpu":
        return max(_native.peak_flops(dtype, threads) for _ in range(_TRIES))
    size = 8192
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"  # what the recurrent layers use
    try:
        return 2 * size**3 / median_seconds({"mm": lambda: matrix @ matrix}, 0.3, device)["mm"]
    finally:
        matmul.fp32_precision = before


@cache
def _bandwidth(size: int, threads: int) -> float:
    return max(_native.read_bandwidth(size, threads) for _ in range(_TRIES))
