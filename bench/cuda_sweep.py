"""Times each CUDA schedule over batch and hidden size, beside the planner's estimate, to fit its costs.

python -m bench.cuda_sweep > sweep.jsonl

A line is one pass of one plan: the sizes that `explain` prints, `estimated_ns` among them, and `measured_ns`.
Both are for one step. The measured one is the slope between two lengths, so a call's fixed costs cancel.
"""

import argparse
import itertools
import json
import math
import re
import time
from collections.abc import Iterator

import torch

import fused_rnn
from fused_rnn import _cuda_backend

PASSES = ("forward", "backward")
INPUT_SIZE = 8  # small, and the weights frozen, since the planner's costs leave the large products out


def shortest_seconds(layer: torch.nn.Module, input: torch.Tensor, repeats: int) -> dict[str, float]:
    def now() -> float:
        if input.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    best = dict.fromkeys(PASSES, math.inf)
    for _ in range(repeats + 1):  # the first makes the proofs
        start = now()
        output = layer(input)[0]
        middle = now()
        torch.autograd.grad(output, input, output)
        best = {
            "forward": min(best["forward"], middle - start),
            "backward": min(best["backward"], now() - middle),
        }
    return best


def measure(layer: torch.nn.Module, batch: int, schedule: str, steps: int, repeats: int) -> Iterator[dict]:
    """Nothing for a pass that the schedule cannot run."""
    short, long = (
        layer.weight_hh_l0.new_empty(length, batch, INPUT_SIZE).normal_().requires_grad_()
        for length in (steps, 3 * steps)
    )
    with _cuda_backend.force_schedule(schedule):
        if f" {schedule}:" not in fused_rnn.explain(layer, long):
            return
        before, after = (shortest_seconds(layer, input, repeats) for input in (short, long))
        explained = fused_rnn.explain(layer, long)  # now without a schedule that has failed its proof
    for name, sizes in re.findall(rf"(forward|backward) {schedule}:(.*)", explained):
        plan = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", sizes)}
        yield {"pass": name, **plan, "measured_ns": round(1e9 * (after[name] - before[name]) / (2 * steps))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cuda_sweep", description=__doc__)
    add = parser.add_argument
    add("--dtype", nargs="+", choices=["float16", "bfloat16", "float32"], default=["float16", "float32"])
    add("--cell", nargs="+", choices=["LSTM", "GRU", "RNN"], default=["LSTM", "GRU"])
    add("--hidden", nargs="+", type=int, default=[64, 128, 256, 512, 1024, 2048])
    add("--batch", nargs="+", type=int, default=[1, 4, 16, 64, 256])
    add("--schedule", nargs="+", choices=_cuda_backend.SCHEDULES, default=_cuda_backend.SCHEDULES)
    add("--steps", type=int, default=128, help="of the shorter call (default: %(default)s)")
    add("--repeats", type=int, default=3)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if reason := _cuda_backend.why_unusable(torch.device("cuda")):
        parser.error(reason)

    card = torch.cuda.get_device_name()
    for dtype, cell, hidden in itertools.product(given.dtype, given.cell, given.hidden):
        layer = getattr(fused_rnn, cell)(INPUT_SIZE, hidden, device="cuda", dtype=getattr(torch, dtype))
        layer.requires_grad_(False)
        for batch, schedule in itertools.product(given.batch, given.schedule):
            case = {"card": card, "dtype": dtype, "cell": cell, "hidden": hidden, "batch": batch}
            for row in measure(layer, batch, schedule, given.steps, given.repeats):
                print(json.dumps(case | {"schedule": schedule} | row), flush=True)


if __name__ == "__main__":
    main()
