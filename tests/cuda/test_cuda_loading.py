"""The CUDA extension under whichever torch is installed, with or without a GPU."""

import ctypes.util
import importlib.util
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from fused_rnn import _cuda_backend

IS_BUILT = importlib.util.find_spec("fused_rnn._C_cuda") is not None


def output_of(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.skipif(not IS_BUILT or not torch.version.cuda, reason="needs the extension and a CUDA torch")
def test_it_finds_its_symbols_in_torch():
    assert _cuda_backend.status().startswith("built for CUDA")
    _cuda_backend.extension.find_symbols()


@pytest.mark.skipif(not IS_BUILT or torch.version.cuda, reason="needs the extension and a torch without CUDA")
def test_it_links_against_nothing_but_torchs_cpu_library():
    assert output_of("import fused_rnn._C_cuda as extension; print(extension.build)").startswith("CUDA 1")


@pytest.mark.parametrize(
    ("is_built", "versions", "reason"),
    [
        (False, {"cuda": "13.0"}, "no CUDA kernels.*nvcc"),
        (True, {"hip": "7.0"}, "ROCm"),
        (True, {}, "this torch has no CUDA"),
        (True, {"cuda": "13.0"}, "did not load.*damaged.*nvcc"),
    ],
)
def test_without_the_extension_it_says_why(is_built, versions, reason, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("cuda", "hip"):
            patch.setattr(torch.version, name, versions.get(name))
        patch.setattr(importlib.util, "find_spec", lambda _: is_built or None)
        patch.setattr(importlib, "import_module", Mock(side_effect=ImportError("damaged")))
        extension, absence = _cuda_backend._load()
    monkeypatch.setattr(_cuda_backend, "extension", extension)
    monkeypatch.setattr(_cuda_backend, "_absence", absence)
    assert re.search(reason, _cuda_backend.why_unusable(torch.device("cuda")))


@pytest.fixture
def card(monkeypatch):
    """A made-up extension, whose kernels suit the two cards that torch is made to see: sm_70 and sm_75."""
    extension = Mock(**{"mismatch.return_value": "", "verdict.return_value": (0, "")})
    monkeypatch.setattr(_cuda_backend, "extension", extension)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5 * index))
    _cuda_backend._mismatch.cache_clear()
    yield extension
    _cuda_backend._mismatch.cache_clear()


def test_each_card_is_judged_once_and_for_itself(card):
    for _ in range(2):
        assert re.search("need sm_75.*cuda:0 is sm_70", _cuda_backend.why_unusable(torch.device("cuda:0")))
        assert _cuda_backend.why_unusable(torch.device("cuda")) == ""
    card.mismatch.assert_called_once_with(1)


def test_a_torch_without_the_entry_points_is_a_reason(card):
    card.find_symbols.side_effect = RuntimeError(
        "fused_rnn: this build of torch does not provide cublasGemmEx"
    )
    assert _cuda_backend.why_unusable(torch.device("cuda")).startswith("this build of torch does not provide")
    assert _cuda_backend.status().startswith("built for")  # `python -m fused_rnn` gets as far as the reason


@pytest.mark.skipif(
    not IS_BUILT or bool(ctypes.util.find_library("cuda")), reason="needs the extension and no driver"
)
def test_the_runtime_itself_reports_a_driver_that_is_too_old(card):
    """To CUDA's runtime, no driver is one that is too old."""
    program = "import fused_rnn._C_cuda as extension; print(extension.mismatch(0), end='')"
    card.mismatch.return_value = output_of(program)
    reason = _cuda_backend.why_unusable(torch.device("cuda"))
    assert re.search(r"kernels \(CUDA 1.*sm_\d+\) need a newer driver.*pip install", reason)
