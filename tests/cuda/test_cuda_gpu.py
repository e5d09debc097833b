"""What only a GPU can show: streams, graphs, synchronisation, real sizes, and the hardware's memory order."""

import json
import subprocess
import sys

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits, distance
from problems import Problem, Trial, dtype_name

import fused_rnn
from fused_rnn import _cuda_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=_cuda_backend.SCHEDULES)
def schedule(request):
    with _cuda_backend.force_schedule(request.param):
        yield request.param


def training_step(hidden=96, steps=40, device="cuda"):
    """The input, and a function that gives the output and every gradient for it."""
    layer = fused_rnn.LSTM(24, hidden, num_layers=2, bidirectional=True).to(device, torch.float16)
    input = torch.randn(steps, 21, 24, device=device, dtype=torch.float16, requires_grad=True)
    lengths = torch.randint(steps + 1, (21,), device=device)

    def step():
        output, _ = layer(input, lengths=lengths)
        return [output.detach(), *torch.autograd.grad(output, [input, *layer.parameters()], output.detach())]

    return input, step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize(("batch", "hidden"), [(520, 128), (33, 256), (16, 512), (9, 1150), (2, 2048)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_real_sizes(cell, batch, hidden, dtype, schedule):
    assert_accurate(Problem(cell, frozenset({"bidirectional"}), 12, batch, 60, hidden, dtype), "cuda")


def test_several_chunks(schedule):
    features = frozenset({"bidirectional", "packed", "recompute"})
    assert_accurate(Problem("lstm", features, steps=100, batch=400, inputs=16, hidden=128), "cuda")


def test_more_than_65535_steps(schedule):
    layer, input = fused_rnn.GRU(2, 8), torch.randn(70_000, 1, 2)
    results = []
    for device in ("cpu", "cuda"):
        output, _ = layer.to(device)(input.to(device))
        results.append(
            [t.cpu() for t in (output, *torch.autograd.grad(output.mean(), list(layer.parameters())))]
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_graph_capture(schedule):
    input, step = training_step()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    for _ in range(3):
        input.detach().normal_()
        graph.replay()
        assert_same_bits(captured, step())


@pytest.mark.parametrize("hidden", [96, 400])
def test_the_same_bits_beside_a_busy_stream(hidden, schedule):
    _, step = training_step(hidden)
    expected, noise, side = step(), torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
    for _ in range(20):
        with torch.cuda.stream(side):
            torch.mm(noise, noise)
        assert_same_bits(step(), expected)
    side.synchronize()


def test_the_current_stream_is_used_and_never_waited_for(schedule):
    input, step = training_step(steps=6)  # a full queue of launches would block the host
    expected, data, side = step(), input.detach().clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # this stream's first allocations may wait
        input.detach().zero_()
        torch.cuda._sleep(10**9)
        asleep = side.record_event()
        input.detach().copy_(data)
        results = step()
        assert not asleep.query()
    side.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(schedule):
    assert_accurate(Problem("lstm", frozenset({"bidirectional"})), "cuda:1")
    assert torch.cuda.current_device() == 0


def test_the_flag_for_matmul_does_not_lower_precision(set_precision):
    problem = Problem("lstm", steps=8, batch=64, inputs=256, hidden=256)
    exact = Trial(problem, "cuda", torch.float64).run("reference")
    set_precision(torch.backends.cuda.matmul, "tf32")
    with _cuda_backend.force_schedule("stepwise"):
        results = Trial(problem, "cuda").run()
    for name, value in exact.items():
        assert distance(results[name], value) < 1e-5 * value.norm().item(), name


def test_a_bad_length_fails_a_device_side_assertion():
    program = """
import torch, fused_rnn
fused_rnn.GRU(2, 3).cuda()(torch.zeros(4, 2, 2).cuda(), lengths=torch.tensor([1, 5]).cuda())
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "lengths must lie between" in done.stdout + done.stderr


def test_running_out_of_memory_raises_torchs_own_error():
    layer, input = fused_rnn.GRU(2, 512).cuda(), torch.zeros(1, 1, 2, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        layer(input.expand(2**15, 2**15, 2))
    assert layer(input)[0].isfinite().all()


def test_pinned_resets_may_be_overwritten_once_the_call_returns():
    layer, input = fused_rnn.GRU(2, 8).cuda(), torch.randn(5, 3, 2, device="cuda")
    reset = torch.zeros(5, 3, dtype=torch.bool).pin_memory()
    expected = layer(input, reset=reset)[0]
    torch.cuda._sleep(10**8)
    output = layer(input, reset=reset)[0]
    reset.fill_(True)
    assert_same_bits(output, expected)


def run_fresh(program):
    """In a process where nothing has been proved."""
    subprocess.run([sys.executable, "-W", "error:fused_rnn", "-c", program], check=True)


def test_a_capture_before_any_proof_runs_stepwise():
    run_fresh("""
import torch, fused_rnn
layer, input = fused_rnn.GRU(4, 32).cuda().requires_grad_(False), torch.randn(9, 2, 4, device="cuda")
input[0] @ input[0].T  # cuBLAS cannot start up during a capture
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = layer(input)[0]
graph.replay()
assert fused_rnn._cuda_backend.verdict("stepwise", 0) == (0, "")
with fused_rnn._cuda_backend.force_schedule("stepwise"):
    assert torch.equal(captured, layer(input)[0])
""")


def test_proofs_leave_the_generators_and_the_memory_as_they_were():
    run_fresh("""
import torch, fused_rnn
layer, input = fused_rnn.GRU(4, 32).cuda().requires_grad_(False), torch.randn(9, 2, 4, device="cuda")
input[0] @ input[0].T  # torch keeps a workspace
def state():
    return torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist(), torch.cuda.memory_allocated()
before = state()
layer(input)
assert fused_rnn._cuda_backend.verdict("block", 0) == (1, "")
assert state() == before
""")


def test_timed_plans_are_right_and_then_repeat_their_bits(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    problem = Problem("lstm", frozenset({"bidirectional"}), 30, 9, 16, 200, torch.float16)
    assert_same_bits(Trial(problem, "cuda").run(), Trial(problem, "cuda").run())
    assert_accurate(problem, "cuda")


def test_explain_names_the_schedule():
    with _cuda_backend.force_schedule("block"):
        text = fused_rnn.explain(fused_rnn.GRU(4, 32).cuda(), torch.zeros(9, 2, 4, device="cuda"))
    assert "forward block:" in text
    assert "backward block:" in text


def test_the_sweep_has_a_row_for_each_pass_that_a_schedule_can_run():
    command = [
        sys.executable,
        "-m",
        "bench.cuda_sweep",
        "--dtype",
        "float16",
        "--cell",
        "GRU",
        "--batch",
        "4",
    ]
    lines = subprocess.check_output([*command, "--hidden", "64", "256", "--schedule", "block"], text=True)
    rows = [json.loads(line) for line in lines.splitlines()]
    assert [(row["hidden"], row["pass"]) for row in rows] == [(64, "forward"), (64, "backward")]
    assert all(row["estimated_ns"] > 0 and "measured_ns" in row for row in rows)
