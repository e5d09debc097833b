"""What tests/ and bench/tests/ share."""

import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before any test imports ONNX Runtime

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def set_precision():
    """Sets a backend's fp32_precision for one test. monkeypatch cannot undo that on every backend."""
    before = {}

    def set_for(backend, precision):
        before.setdefault(backend, backend.fp32_precision)
        backend.fp32_precision = precision

    yield set_for
    for backend, precision in before.items():
        backend.fp32_precision = precision


@pytest.fixture(autouse=True)
def repeatable():
    """A fixed seed, and true float32 on a GPU."""
    torch.manual_seed(0)
    # Not the flag for RNNs alone: torch.export raises while it differs from the one for convolutions.
    torch.backends.cudnn.allow_tf32 = "cuda" not in DEVICES
