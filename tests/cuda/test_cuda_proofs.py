"""Proofs on first use, with faults planted in the host build: tests/cuda/host/run.py."""

import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from problems import Problem, Trial
from torch.utils._python_dispatch import TorchDispatchMode

from fused_rnn import __main__ as command
from fused_rnn import _cuda_backend
from fused_rnn._cuda_backend import SCHEDULES, force_schedule, verdict
from fused_rnn._export import standard
from fused_rnn._routes import router

HOST = sys.modules.get("cuda_on_host")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the host build")

PROBLEM = Problem("lstm", steps=4, batch=2, hidden=37, dtype=torch.float16)
WRONG = r"element \d+ of .* is .*, where stepwise gives"
FAULTS = [
    *((schedule, "wrong_sum", WRONG) for schedule in SCHEDULES[1:]),
    *((schedule, "lost_message", "waited in vain") for schedule in ("cluster", "grid")),
    *((schedule, "refusal", "too many blocks") for schedule in ("cluster", "grid")),
]


@pytest.fixture(autouse=True)
def new_card(set_limits):
    set_limits()


def plant(fault, schedule):
    HOST.plant(fault, schedule if schedule in ("cluster", "grid") else "plain")


def proofs():
    """The number passed, for each schedule that has passed any."""
    return {schedule: count for schedule in SCHEDULES if (count := verdict(schedule, 0)[0])}


def infer(problem=PROBLEM):
    with torch.no_grad():
        return Trial(problem).forward()


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("schedule", "fault", "symptom"), FAULTS, ids=[f"{s}-{f}" for s, f, _ in FAULTS])
def test_a_faulty_schedule_is_switched_off_with_one_warning(schedule, fault, symptom, backward):
    with force_schedule(schedule):
        if backward:
            Trial(PROBLEM).forward()  # the forward pass is proved while all is well
        trial = Trial(PROBLEM)
        output = trial.forward()["output"] if backward else None
        plant(fault, schedule)
        with pytest.warns(RuntimeWarning) as caught:
            output.sum().backward() if backward else trial.forward()
    message = str(caught[0].message)
    assert f"schedule '{schedule}' failed on the host twin" in message
    assert f"{'backward' if backward else 'forward'} pass of a float16 lstm (training)" in message
    assert re.search(symptom, message)
    assert verdict(schedule, 0)[1] in message
    assert sum(f"'{schedule}'" in str(warning.message) for warning in caught) == 1

    with force_schedule(schedule):  # with the fault still there, and for another cell too
        assert_accurate(PROBLEM)
        assert_accurate(PROBLEM.using(cell="gru"))


def test_each_next_schedule_takes_over_until_one_is_right():
    with force_schedule("stepwise"):
        expected = Trial(PROBLEM).run()
    HOST.plant("wrong_sum")
    with pytest.warns(RuntimeWarning) as caught:
        assert_same_bits(Trial(PROBLEM).run(), expected)
    failed = [re.search(r"schedule '(\w+)'", str(warning.message))[1] for warning in caught]
    assert failed[0] == "block"
    assert sorted(failed) == sorted(SCHEDULES[1:])


def test_a_warning_that_is_an_error_still_switches_off():
    plant("lost_message", "grid")
    with force_schedule("grid"), warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="'grid' failed"):
            infer()
        assert_accurate(PROBLEM)


@pytest.mark.parametrize("schedule", ["cluster", "grid"])
def test_after_its_proof_a_lost_message_is_an_error(schedule):
    with force_schedule(schedule):
        infer()
        plant("lost_message", schedule)
        with pytest.raises(RuntimeError, match=r"device-side assertion.*waited in vain"):
            infer()


@pytest.mark.parametrize("schedule", ["cluster", "grid"])
def test_after_its_proof_a_refused_launch_is_run_again_another_way(schedule):
    problem = PROBLEM.adding("recompute", "bidirectional")
    with force_schedule(schedule):
        assert_accurate(problem)
        plant("refusal", schedule)
        with pytest.warns(RuntimeWarning, match=f"'{schedule}' failed.*too many blocks"):
            assert_accurate(problem)


def test_wrong_stepwise_results_are_an_error_and_make_the_device_unusable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_cuda_backend, "_mismatch", lambda _: "")
    card = torch.device("cuda:0")
    assert _cuda_backend.why_unusable(card) == ""
    HOST.plant("wrong_product")
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"wrong results on the host twin.*float16 lstm.*the CPU gives"
        ):
            infer()
    assert HOST.count("calls") == 0
    assert "wrong results" in _cuda_backend.why_unusable(card)


def test_a_module_whose_stepwise_proof_fails_runs_on_torchs_op(monkeypatch):
    for module in (router, standard):  # which would not ask about the twin's CPU tensors
        monkeypatch.setattr(module, "why_no_kernels", lambda _: verdict("stepwise", 0)[1])
    trial = Trial(PROBLEM.using(dtype=torch.float32))
    HOST.plant("wrong_product")
    with pytest.warns(UserWarning, match="without its kernels: the CUDA kernels give wrong results"):
        assert_same_bits(trial.run(), trial.run("torch"))


def test_running_out_of_memory_is_no_verdict():
    HOST.plant("no_memory")
    with pytest.raises(torch.OutOfMemoryError):
        infer()
    assert verdict("block", 0) == (0, "")
    HOST.plant("")
    infer()
    assert verdict("block", 0) == (1, "")


def test_a_proof_is_made_once_for_each_variant_and_pass(set_limits):
    with force_schedule("block"):
        infer()
        infer(PROBLEM.using(steps=7, batch=3, hidden=5).adding("stacked", "no_bias", "no_state"))
        assert proofs() == {"stepwise": 1, "block": 1}
        assert HOST.count("waits") == 0
        others = [
            PROBLEM.using(cell="gru"),
            PROBLEM.using(dtype=torch.float32),
            *map(
                PROBLEM.adding,
                ["packed", "lengths", "mask", "reset", "recurrent_dropout", "zoneout", "return_states"],
            ),
        ]
        for count, problem in enumerate(others, start=2):
            infer(problem)
            assert proofs() == {"stepwise": count, "block": count}

        set_limits()  # another device
        Trial(PROBLEM.using(dtype=torch.float32)).run()
        assert proofs() == {"stepwise": 1, "block": 2}
        HOST.allow_tf32(True)
        try:
            Trial(PROBLEM.using(dtype=torch.float32)).run()
        finally:
            HOST.allow_tf32(False)
        assert proofs() == {"stepwise": 2, "block": 4}


def test_a_capture_uses_only_what_is_proved_and_else_stepwise():
    """The twin raises if a capture is waited for."""
    with force_schedule("cluster"):
        HOST.set_capturing(True)
        unproved = Trial(PROBLEM).run()
        assert (proofs(), HOST.count("cluster")) == ({}, 0)
        HOST.set_capturing(False)
        expected = Trial(PROBLEM).run()
        launches = HOST.count("cluster")
        HOST.set_capturing(True)
        assert_same_bits(Trial(PROBLEM).run(), expected)
        assert HOST.count("cluster") == 2 * launches > 0
    with force_schedule("stepwise"):
        assert_same_bits(unproved, Trial(PROBLEM).run())


def _in_inference_mode(layer, input):
    with torch.inference_mode():
        return layer(input)


def _compiled(layer, input):
    torch.compiler.reset()
    return torch.compile(lambda x: layer(x), backend="aot_eager")(input)


def _in_a_thread(layer, input):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(layer, input).result()


ROUTES = {
    "inference_mode": _in_inference_mode,
    "compiled": _compiled,
    "exported": lambda layer, input: torch.export.export(layer, (input,)).module()(input),
    "thread": _in_a_thread,
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_the_ops_is_protected(route):
    layer, input = PROBLEM.module(), torch.randn(4, 2, 7)
    with force_schedule("tiled"):
        expected = layer(input)
    plant("lost_message", "grid")
    with force_schedule("grid"), pytest.warns(RuntimeWarning, match="'grid' failed"):
        results = ROUTES[route](layer, input)
    assert_same_bits(results, expected)


def test_threads_that_start_together_all_get_right_results_and_one_warning():
    layer, input, start = PROBLEM.module(), torch.randn(4, 2, 7), threading.Barrier(4)

    def train(_):
        start.wait()
        return torch.autograd.grad(layer(input)[0].sum(), list(layer.parameters()))

    plant("lost_message", "grid")
    with force_schedule("grid"), pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train, range(4)))
    assert len(caught) == 1
    assert proofs() == {"stepwise": 1, "tiled": 2}
    with force_schedule("tiled"):
        assert_same_bits(results, [torch.autograd.grad(layer(input)[0].sum(), list(layer.parameters()))] * 4)


def test_a_first_call_looks_like_any_other_to_modes_hooks_autocast_and_generators():
    layer, input = PROBLEM.module(), torch.randn(4, 2, 7)

    def observe():
        seen = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.append(op)
                return op(*args, **kwargs or {})

        def pack(tensor):
            seen.append(tensor.shape)
            return tensor

        with Watch(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            with torch.autocast("cpu", torch.bfloat16):
                output = layer(input)[0]
            return seen, torch.autograd.grad(output.sum(), list(layer.parameters()))

    before = torch.get_rng_state()
    first, again = observe(), observe()
    assert proofs() == {"stepwise": 1, "block": 2}
    assert first[0] == again[0]
    assert torch.ops.fused_rnn.backward.default in first[0]
    assert_same_bits(first[1], again[1])
    assert torch.equal(torch.get_rng_state(), before)


def test_the_command_prints_each_schedules_verdict(set_limits, capsys):
    set_limits(architecture=80)
    plant("lost_message", "grid")
    assert not command.check_schedules("cpu", 0, [torch.float32])
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "schedule stepwise on cpu: ok (3 proofs)",
        "schedule tiled on cpu: ok (6 proofs)",
        "schedule block on cpu: ok (6 proofs)",
        "schedule cluster on cpu: not on this card",
    ]
    assert re.match("schedule grid on cpu: FAILED: in the forward pass .* waited in vain", lines[4])
