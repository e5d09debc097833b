import pytest
import torch
from hypothesis import settings

import bench  # noqa: F401 (turns off ONNX Runtime's telemetry before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """A fixed seed, and true float32 on a GPU."""
    torch.manual_seed(0)
    if "cuda" in DEVICES:
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
