"""Huge sizes, scarce memory, interrupts, long runs, and company in the process."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accuracy import assert_same_bits
from problems import Problem, Trial
from torch.utils.data import DataLoader

import fused_rnn
from fused_rnn import _native

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def process_bytes():
    """Mapped and resident."""
    return [
        int(pages) * os.sysconf("SC_PAGE_SIZE") for pages in Path("/proc/self/statm").read_text().split()[:2]
    ]


def output_and_gradients(layer, x, **keywords):
    x = x.detach().requires_grad_()
    output = layer(x, **keywords)[0]
    return output.detach(), *torch.autograd.grad(output.sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
def test_a_million_steps(options, device):
    layer = fused_rnn.LSTM(2, 4, bidirectional=True, device=device, **options)
    x = torch.randn(1_000_000, 1, 2, device=device)
    long, short = output_and_gradients(layer, x), output_and_gradients(layer, x[-300:])
    for ours, expected in zip(long[:2], short[:2], strict=True):  # 200 steps are long enough to forget
        torch.testing.assert_close(ours[-100:], expected[-100:])
    assert all(value.isfinite().all() for value in long)


@pytest.mark.slow
@pytest.mark.parametrize("strides", [(2**30 + 8, 8, 1), (8, 2**30 + 8, 1), (3, 1, 2**30 + 8)], ids=str)
def test_input_offsets_past_two_to_the_31(strides, device):
    like = {"device": device, "dtype": torch.bfloat16}
    layer, x = fused_rnn.GRU(3, 16, **like), torch.randn(3, 3, 3, **like)
    spread = torch.empty_strided(x.shape, strides, **like).copy_(x)
    assert_same_bits(output_and_gradients(layer, spread), output_and_gradients(layer, x))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_results_past_two_to_the_31_elements(training, device):
    """In inference the output is that large, and in training what is saved for the backward pass."""
    like = {"device": device, "dtype": torch.bfloat16}
    layer, row = fused_rnn.LSTM(1, 32, **like), torch.randn(1030, 1, 1, **like)
    x = row.expand(-1, 2**14 if training else 2**16, -1)
    with torch.set_grad_enabled(training):
        ours, expected = (output_and_gradients(layer, v)[:2] if training else layer(v)[:1] for v in (x, row))
    for value, single in zip(ours, expected, strict=True):
        assert_same_bits(value[:, -1], value[:, 0])
        assert (value[:, -1] - single[:, 0]).norm() < 2e-2 * single.norm()


def run_under_a_memory_cap():
    import resource

    small, wide, x = fused_rnn.LSTM(8, 64), fused_rnn.LSTM(8, 3000), torch.randn(20, 16, 8)
    before = output_and_gradients(small, x)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes()[0] + (64 << 20), resource.RLIM_INFINITY))
    failures = []
    # Too large, in turn: the output, what is saved, and the packed weights or their gradient
    for layer, steps in ((small, 100_000), (small, 8000), (wide, 20)):
        try:
            output_and_gradients(layer, x[:1].expand(steps, -1, -1))
        except (RuntimeError, MemoryError) as error:
            failures.append(f"{type(error).__name__}: {error}")
    return failures, all(map(torch.equal, output_and_gradients(small, x), before))


@on_linux
def test_a_failed_allocation_raises_and_leaves_the_module_usable():
    failures, unharmed = in_a_new_process(run_under_a_memory_cap)
    assert len(failures) == 3
    assert all("memory" in failure.lower() for failure in failures), failures
    assert unharmed


def test_ctrl_c_ends_a_training_run():
    layer, x = fused_rnn.LSTM(64, 128), torch.randn(500, 32, 64)
    before = output_and_gradients(layer, x)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    deadline = time.monotonic() + 60
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            while time.monotonic() < deadline:
                output_and_gradients(layer, x)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_bits(output_and_gradients(layer, x), before)


def growth_over_100_000_calls():
    torch.set_num_threads(1)
    layer, cell, x = fused_rnn.LSTM(4, 8), fused_rnn.GRUCell(4, 8), torch.randn(2, 2, 4)
    stream, frame = fused_rnn.Stream(layer, 2), x[0].numpy()

    def resident_after(rounds):
        for _ in range(rounds):  # five native calls
            output_and_gradients(layer, x, lengths=[2, 1])
            with torch.no_grad():
                cell(x[0]), stream(x[0]), stream(frame)
        gc.collect()
        return process_bytes()[1]

    settled = resident_after(1000)
    return resident_after(20_000) - settled


@on_linux
def test_100_000_calls_leak_nothing():
    assert in_a_new_process(growth_over_100_000_calls) < 20_000 * 16  # half of malloc's least block a round


class Encoded(torch.utils.data.Dataset):
    def __init__(self):
        self.layer, self.inputs = fused_rnn.GRU(32, 128), torch.randn(4, 30, 16, 32)

    def __len__(self):
        return len(self.inputs)

    @torch.no_grad()
    def __getitem__(self, index):
        return self.layer(self.inputs[index])[1]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_dataloader_workers(start):
    dataset = Encoded()
    expected = list(DataLoader(dataset))  # starts the parent's threads, which a forked child lacks
    loader = DataLoader(dataset, num_workers=2, multiprocessing_context=start, timeout=120)
    torch.testing.assert_close(list(loader), expected)


def test_python_threads_share_a_module(device):
    layer = fused_rnn.LSTM(16, 96, bidirectional=True, device=device)
    inputs = [torch.randn(10 + k, 1 + 3 * k, 16, device=device) for k in range(8)] * 4
    expected = [output_and_gradients(layer, x) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        assert_same_bits(list(threads.map(lambda x: output_and_gradients(layer, x), inputs)), expected)


def denormals_survive():
    """For each element, of enough that all of PyTorch's threads get a share."""
    smallest = torch.ones(1 << 20, dtype=torch.int32).view(torch.float32)
    return (smallest * 2).view(torch.int32) != 0


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_left_as_it_was(flush):
    trial = Trial(Problem("lstm", batch=8).adding("lengths"))
    assert denormals_survive().all()
    torch.set_flush_denormal(flush)
    try:
        before = denormals_survive()
        with _native.force_plan(row_teams=torch.get_num_threads(), direction_teams=1, unit_slices=1):
            trial.run()
        fused_rnn.Stream(trial.layer)(torch.randn(1, trial.problem.inputs))
        trial.keywords["lengths"][0] = 99
        with pytest.raises((ValueError, RuntimeError), match="length"):
            trial.run()
        assert torch.equal(denormals_survive(), before)
    finally:
        torch.set_flush_denormal(False)
