"""scan on the host build of the CUDA backend. All of tests/scan runs on it too, if it is named."""

import sys

import pytest
import torch
from own_cells import assert_scans_as_the_loop, problem

from fused_rnn._scan import proof

HOST = sys.modules.get("cuda_on_host")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the host build")


@pytest.mark.parametrize("name", ["NormLSTM", "MGU", "SRU", "Spiking", "Deep", "SLSTM"])
@pytest.mark.parametrize("dtype, reverse", [(torch.float64, False), (torch.float32, True)])
def test_cells_over_several_chunks(name, dtype, reverse, set_limits):
    set_limits(chunk_bytes=1 << 11)
    before = HOST.count("calls")
    options = {"lengths": [7, 0, 4], "reset": torch.rand(7, 3) < 0.3} if reverse else {"order": 2}
    assert_scans_as_the_loop(*problem(name, dtype=dtype), reverse=reverse, **options)
    assert HOST.count("calls") > before


def test_the_proof_passes_and_can_fail(set_limits, monkeypatch):
    set_limits()
    device = torch.device("cpu")
    monkeypatch.setattr(proof, "_verdicts", {})
    assert proof.why_unproved(device) == ""
    monkeypatch.setattr(proof, "_verdicts", {})
    HOST.plant("wrong_product")
    with pytest.warns(RuntimeWarning, match="failed their proof"):
        assert proof.why_unproved(device)
