"""Puts the host build where the package and the tests look for the CUDA extension."""

import os

import pytest

from fused_rnn import _autograd, _cuda_backend

import cuda_on_host  # isort: skip  (after the package, which defines the ops)

# Few multiprocessors and short chunks, so that small problems take every branch.
SMALL_HOPPER = {"architecture": 90, "multiprocessors": 8, "shared_bytes": 227 << 10, "chunk_bytes": 1 << 14}

_cuda_backend.extension = cuda_on_host
_autograd.is_watched = lambda: True  # or short calls would go around the ops, to the CPU kernels
cuda_on_host.allow_schedules(os.environ.get("FUSED_RNN_CUDA_SCHEDULE") or "default")
cuda_on_host.set_limits(**SMALL_HOPPER)


@pytest.fixture
def set_limits():
    """Changes some of the machine's limits for one test."""
    yield lambda **limits: cuda_on_host.set_limits(**SMALL_HOPPER | limits)
    cuda_on_host.set_limits(**SMALL_HOPPER)
