"""The CUDA extension under whichever torch is installed, with or without a GPU."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from fused_rnn import _cuda_backend

IS_BUILT = importlib.util.find_spec("fused_rnn._C_cuda") is not None


def output_of(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.skipif(not IS_BUILT or not torch.version.cuda, reason="needs the extension and a CUDA torch")
def test_it_finds_its_symbols_in_torch():
    assert _cuda_backend.status().startswith("built for CUDA")


@pytest.mark.skipif(not IS_BUILT or torch.version.cuda, reason="needs the extension and a torch without CUDA")
def test_it_links_against_nothing_but_torchs_cpu_library():
    assert output_of("import fused_rnn._C_cuda as extension; print(extension.build)").startswith("CUDA 1")


def test_a_build_without_it_says_how_to_rebuild():
    program = """
import sys, torch
sys.modules["fused_rnn._C_cuda"] = None
import fused_rnn
try:
    torch.ops.fused_rnn.forward.default.redispatch(
        torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.zeros(1, 1, 1), [], 0, 0
    )
except RuntimeError as error:
    print(error)
"""
    message = output_of(program)
    assert "no CUDA kernels" in message
    assert "nvcc" in message
