"""The benchmark at a tiny size: what it prints and saves, never how long anything takes."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fused_rnn
from bench import __main__ as command
from bench import report, tables
from bench.cases import CELLS, Case, random_shapes
from bench.results import DIRECTORY, Results, Row
from bench.suites import SUITES, Shapes
from bench.targets import judge
from bench.workloads import OPTIONS, Workload

ROOT = Path(__file__).parents[2]
TINY = ["--shape", "6,3,5,8", "--seconds", "0.001", "--threads", "1"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_a_run_is_printed_saved_and_rendered(run, tmp_path, device):
    printed = run(command, *TINY, "--device", device, "--dtype", "float32", "--save", tmp_path)
    training, inference = report.load_runs(tmp_path)
    assert [row.case.cell for row in training.rows] == ["lstm", "gru", "rnn"]
    assert all(
        row.ours > 0 and row.limit > 0 and "torch" in row.peers for row in training.rows + inference.rows
    )
    assert ("onnxruntime" in inference.rows[0].peers) == (device == "cpu")
    assert training.machine["torch"] == torch.__version__
    assert "| GRU 5>8 T6 B3 inference " in printed
    assert "met" in printed or "MISSED" in printed

    page = Path(shutil.copy(ROOT / "docs/benchmarks.md", tmp_path))
    method = page.read_text(encoding="utf-8").partition(report.BEGIN)[0]
    for _ in range(2):
        run(report, "--results", tmp_path, "--docs", tmp_path)
    assert page.read_text(encoding="utf-8").startswith(method)
    assert page.read_text(encoding="utf-8").count("| Whole sequences ") == 1
    assert f"{inference.rows[1].ratio:.2f}x ({inference.rows[1].ratio:.2f})" in page.read_text(
        encoding="utf-8"
    )
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", [name for name in SUITES if name not in ("training", "inference")])
def test_every_other_suite_runs(name, run, tmp_path):
    if name in ("memory", "growth", "serving") and sys.platform != "linux":
        pytest.skip("reads /proc")
    if name == "avx2" and "avx2" not in fused_rnn._native.instruction_sets():
        pytest.skip("needs AVX2")
    printed = run(command, name, *TINY, "--cell", "lstm", "--save", tmp_path)
    (results,) = report.load_runs(tmp_path)
    assert results.rows
    assert all(f"| {row.case} " in printed and (row.ratio or row.cost) for row in results.rows)
    assert f"| `{name}`, against " in report.render_tables([results])
    assert name == "bfloat16" or judge(results)  # its targets are on large cases only


def test_the_manual_and_the_readme_quote_the_stored_results():
    runs = report.load_runs(DIRECTORY)
    assert report.render_tables(runs) in (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    for results in runs:
        if results.device == "cpu" and results.suite in report.CHARTED:
            _, rows = report.charted_rows(results)
            means = [tables.mean_ratio([row.ratio for row in rows if row.case.cell == c]) for c in CELLS]
            assert " | ".join(means) in (ROOT / "README.md").read_text(encoding="utf-8")


def test_a_wrong_result_is_not_timed_or_saved(run, tmp_path, monkeypatch):
    forward = fused_rnn.GRU.forward
    monkeypatch.setattr(fused_rnn.GRU, "forward", lambda *arguments: [1.01 * forward(*arguments)[0]])
    with pytest.raises(SystemExit, match="wrong results"):
        run(command, "training", *TINY, "--save", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["nothing"], ["--shape", "1,2,3"], ["--shape", "1,2,0,4"]], ids=str)
def test_bad_arguments_are_named(arguments, run, capsys):
    with pytest.raises(SystemExit):
        run(command, *arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("case", random_shapes("cpu", seed=1, count=6), ids=str)
def test_flops_are_those_that_pytorch_counts(case):
    case = replace(case, steps=2, batch=3, mode="inference")
    with FlopCounterMode(display=False) as counter:
        Workload(case, "cpu").reference()()
    assert case.flops == counter.get_total_flops()


def test_targets_are_judged_on_their_own_cases():
    rows = [
        Row(Case("lstm", 100, 16, 32, 32), ours=1, peers={"torch": 8}, limit=0.1),
        Row(Case("lstm", 100, 16, 256, 256), ours=2, peers={"torch": 1, "other": 4}, limit=1.8),
        Row(Case("lstm", 1, 16, 256, 256), ours=1, peers={"torch": 100}, limit=0.1),
    ]
    verdicts = judge(Results("training", "cpu", "", {}, rows))
    assert [verdict.figure for verdict in verdicts] == pytest.approx([2, 0.5, 0.9])  # mean, worst, share
    assert [(verdict.met, verdict.failing) for verdict in verdicts[1:]] == [(False, 1), (True, 0)]


@pytest.mark.parametrize(
    ("cell", "layer", "met"), [(1.4, 7, [True, True]), (2.9, 2.9, [False, True]), (9, 1.2, [True, False])]
)
def test_single_steps_need_a_mean_and_a_floor(cell, layer, met):
    rows = [
        Row(Case("gru", 1, 1, 32, 32, mode=mode), ours=1, peers={"torch": ratio})
        for mode, ratio in (("cell", cell), ("inference", layer))
    ]
    assert [verdict.met for verdict in judge(Results("steps", "cpu", "", {}, rows))] == met


def test_the_cases_cover_every_option_and_the_gpu_grid():
    assert {case.variant for case in SUITES["options"].cases(Shapes("cpu"))} == set(OPTIONS)
    assert Case("gru", 512, 256, 2048, 2048) in SUITES["training"].cases(Shapes("cuda"))
    assert random_shapes("cpu", 0, 5) == random_shapes("cpu", 0, 5) != random_shapes("cpu", 1, 5)
