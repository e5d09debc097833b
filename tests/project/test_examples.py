"""Each example, at a small size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fused_rnn

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_MODEL = ["--steps", "100", "--hidden", "48", "--batch", "16", "--length", "32", "--sample", "80"]


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script in this process and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(label, printed):
    return [float(figure) for figure in re.findall(rf"{label} (\d[\d.e-]*)", printed)]


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_the_language_model_follows_the_loss_curve_of_torch_nn(cell, example, device):
    arguments = [*SMALL_MODEL, "--cell", cell, "--device", device, "--layers", 2]
    ours, theirs = (
        example("language_model.py", *arguments, "--layer", layer) for layer in ("fused", "torch")
    )
    for label in ("loss", "held-out"):
        curve = figures(label, ours)
        assert len(curve) == 10
        assert curve[-1] < curve[0] - 0.3
        assert curve == pytest.approx(figures(label, theirs), abs=3e-4)  # printed with four decimals
    assert "tokens/s" in ours


def test_the_language_model_learns_a_text_file_and_samples_it(example, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("schön ist die Welt\n" * 100, encoding="utf-8-sig", newline="\r\n")
    printed = example("language_model.py", path, *SMALL_MODEL, "--steps", 300)
    assert printed.startswith("1,900 characters")
    assert "schön ist die Welt\n" in printed.partition("Sample:")[2]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"caf\xe9 " * 999, "UTF-8"), (b"brief", "5 characters")]
)
def test_the_language_model_says_what_is_wrong_with_a_file(content, message, example, tmp_path):
    path = tmp_path / "text.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("language_model.py", path)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_the_language_model_under_torchrun_matches_one_process(example, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run = subprocess.run(
        [*torchrun, EXAMPLES / "language_model.py", *SMALL_MODEL], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    alone = figures("held-out", example("language_model.py", *SMALL_MODEL))
    assert figures("held-out", run.stdout) == pytest.approx(alone, abs=3e-4)
    assert run.stdout.count("Sample:") == 1


def test_the_language_model_follows_the_float32_curve_in_tf32_and_keeps_its_loss_in_int8(
    example, set_precision
):
    arguments = [*SMALL_MODEL, "--hidden", 128, "--steps", 150, "--int8"]
    plain = example("language_model.py", *arguments)
    set_precision(torch.backends.mkldnn.rnn, "ieee")  # to undo the script's setting afterwards
    with fused_rnn._native.force_plan(narrow=True):
        rounded = example("language_model.py", *arguments, "--precision", "tf32")
    for label in ("loss", "held-out"):
        assert figures(label, rounded) == pytest.approx(figures(label, plain), abs=1e-3)
    assert figures("In int8:", plain) == pytest.approx(figures("held-out", plain)[-1:], rel=2e-3)


def test_live_clients_get_what_each_would_alone(example):
    assert figures("largest difference", example("live_clients.py", "--clients", 40))[0] < 1e-5


def test_the_classifier_learns(example):
    assert (
        figures("accuracy", example("classifier.py", "--steps", 200, "--hidden", 32))[-1] > 75
    )  # chance: 20


def test_the_encoder_and_decoder_learn(example):
    assert figures("accuracy", example("encoder_decoder.py", "--steps", 250, "--hidden", 64))[-1] > 60


def test_only_gated_cells_remember(example, tmp_path):
    plot = tmp_path / "gates.png"
    printed = example("why_gates.py", "--length", 60, "--steps", 600, "--plot", plot)
    rnn, *gated = figures("first step", printed)
    assert rnn < 1e-6 * min(gated)
    rnn, *gated = figures("final error", printed)
    assert rnn > 0.12  # guessing gives 0.167
    assert max(gated) < 0.03
    assert plot.read_bytes().startswith(b"\x89PNG")
