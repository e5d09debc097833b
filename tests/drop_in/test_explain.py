import subprocess
import sys

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from fused_rnn import GRU, LSTM, LSTMCell, explain
from fused_rnn._native import force_plan, instruction_sets


def test_describes_the_call():
    text = explain(GRU(8, 64, 3, batch_first=True), torch.randn(4, 30, 8))
    assert "float32, training: 30 steps, batch 4, 120 tokens" in text
    assert f"instruction set: {instruction_sets()[0]}" in text
    assert "Layers 1 to 2:" in text
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        text = explain(GRU(8, 64), pack_sequence([torch.randn(5, 8), torch.randn(2, 8)]))
    assert "bfloat16, inference: 5 steps, batch 2, 7 tokens" in text


def test_short_calls_read_the_weights_in_place_and_long_ones_pack_them():
    assert "packed" not in explain(LSTMCell(256, 256), torch.randn(256))
    assert "in place" not in explain(LSTM(256, 256), torch.randn(100, 64, 256))


def test_reports_a_forced_plan():
    with force_plan("portable", unit_slices=3):
        text = explain(LSTM(8, 64), torch.randn(5, 8))
    assert "portable" in text
    assert "3 by hidden unit" in text


@torch.no_grad()
def test_reports_a_wavefront():
    with force_plan(wavefront_threads=2):
        assert "by layer, as [0, 0, 1, 1]" in explain(LSTM(64, 64, 4), torch.randn(500, 1, 64))


def test_refuses_what_the_layer_would():
    with pytest.raises(RuntimeError, match="Expected 8, got 9"):
        explain(LSTM(8, 64), torch.randn(5, 2, 9))
    with pytest.raises(TypeError, match="must be a tensor, got PackedSequence"):
        explain(LSTMCell(8, 64), pack_sequence([torch.randn(5, 8)]))


def test_the_self_check_passes():
    printed = subprocess.run(
        [sys.executable, "-m", "fused_rnn"], capture_output=True, text=True, check=True
    ).stdout
    assert torch.__version__ in printed
    assert instruction_sets()[0] in printed
    assert "CUDA" in printed
    assert printed.count("on cpu: ok") == 3
