"""Puts the host build where the package and the tests look for the CUDA extension."""

import os

import pytest

from fused_rnn import _cuda_backend
from fused_rnn._ops import kernels
from fused_rnn._routes import saved
from fused_rnn._scan import autograd

import cuda_on_host  # isort: skip  (after the package, which defines the ops)

# Few multiprocessors and short chunks, so that small problems take every branch.
SMALL_HOPPER = {"architecture": 90, "multiprocessors": 8, "shared_bytes": 227 << 10, "chunk_bytes": 1 << 14}

_cuda_backend.extension = cuda_on_host
# Or calls would go around the ops, to the CPU kernels.
kernels.is_watched = autograd.is_watched = lambda input: True
saved._is_cuda = lambda call: True
cuda_on_host.allow_schedules(os.environ.get("FUSED_RNN_CUDA_SCHEDULE") or "default")
cuda_on_host.insert_card(**SMALL_HOPPER)


@pytest.fixture
def set_limits():
    """Inserts a new card for one test, with other limits if any are given."""
    yield lambda **limits: cuda_on_host.insert_card(**SMALL_HOPPER | limits)
    cuda_on_host.insert_card(**SMALL_HOPPER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """In every test, each instance of a kernel must have run in a proof before it serves a call."""
    before = cuda_on_host.count("unproved")
    result = yield
    assert cuda_on_host.count("unproved") <= before
    return result
