import pytest
import torch
from hypothesis import settings

import bench  # noqa: F401 (turns off ONNX Runtime's telemetry before any test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("thorough", deadline=None, database=None, max_examples=3000)
settings.load_profile("seeded")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    """Every device there is. float32 is true float32 on each."""
    rnn = torch.backends.cudnn.rnn
    before, rnn.fp32_precision = rnn.fp32_precision, "ieee"
    yield request.param
    rnn.fp32_precision = before


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
