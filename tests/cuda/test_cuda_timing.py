"""Plans by measurement. The host build's clock counts launches, at the prices that a test sets."""

import sys

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from problems import Problem, Trial

HOST = sys.modules.get("cuda_on_host")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the host build")

PROBLEM = Problem("gru", steps=5, batch=2, hidden=37)  # the estimates favour `block`, a plain launch


@pytest.fixture(autouse=True)
def benchmark(set_limits, monkeypatch):
    set_limits()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


def favour(kind):
    HOST.set_launch_seconds({"plain": 1, "cluster": 100, "grid": 100} | {kind: -50})


def happenings(problem=PROBLEM):
    """Which of these a training step has."""
    names = ["cluster", "grid", "waits"]
    before = list(map(HOST.count, names))
    Trial(problem).run()
    return {name for name, count in zip(names, before, strict=True) if HOST.count(name) > count}


@pytest.mark.parametrize("kind", ["cluster", "grid"])
def test_the_winner_is_kept_and_is_used_only_under_the_flag(kind):
    favour(kind)
    assert happenings() == {"cluster", "grid", "waits"}
    favour("plain")
    assert happenings() == {kind}
    assert happenings(PROBLEM.using(steps=7)) == {kind}
    torch.backends.cudnn.benchmark = False
    assert happenings() == set()


@pytest.mark.parametrize("change", [{"steps": 9}, {"batch": 3}, {"hidden": 38}, {"cell": "lstm"}], ids=str)
def test_another_shape_is_timed_anew(change):
    happenings()
    assert "waits" in happenings(PROBLEM.using(**change))


def test_a_call_that_is_timed_gives_the_winners_results():
    problem = PROBLEM.adding("stacked", "bidirectional", "recompute", "lengths").using(dtype=torch.float16)
    favour("cluster")
    assert_same_bits(Trial(problem).run(), Trial(problem).run())
    assert_accurate(problem)


def test_a_capture_times_nothing_but_takes_a_known_winner():
    favour("grid")
    happenings()
    HOST.set_capturing(True)
    assert happenings() == {"grid"}
    assert happenings(PROBLEM.using(batch=3)) == set()


def test_deterministic_algorithms_overrule_the_flag():
    favour("grid")
    happenings()
    torch.use_deterministic_algorithms(True)
    try:
        assert happenings() == happenings(PROBLEM.using(batch=3)) == set()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_schedule_that_fails_its_proof_is_not_timed():
    favour("grid")
    HOST.plant("lost_message", "grid")
    with pytest.warns(RuntimeWarning, match="'grid' failed"):
        assert happenings() == {"cluster", "waits"}


def test_an_exported_graph_follows_the_flag():
    layer, input = PROBLEM.module(), torch.randn(5, 2, 7)
    torch.backends.cudnn.benchmark = False
    program = torch.export.export(layer, (input,)).module()
    program(input)
    assert HOST.count("waits") == 0
    torch.backends.cudnn.benchmark = True
    program(input)
    assert HOST.count("waits") > 0
