"""Times several calls against each other."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

ROUNDS, FEWEST_ROUNDS = 5, 3


def median_seconds(calls: Mapping[str, Call], seconds: float, device: str = "cpu") -> dict[str, float]:
    """Each call's median time. They take turns, so that a drift in the machine's speed meets them all.

    Every call gets about `seconds` in all. It runs at least once a round, so long calls get fewer rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for done in range(ROUNDS):
        if done >= FEWEST_ROUNDS and sum(map(sum, samples.values())) > 3 * seconds * len(calls):
            break
        for name, call in calls.items():
            _wait_for_idle_threads()
            samples[name] += _take_turn(call, seconds / ROUNDS, device)
    return {name: statistics.median(times) for name, times in samples.items()}


def fastest(calls: Sequence[Call], seconds: float) -> Call:
    """The quickest of several ways to do one thing on the CPU."""
    if len(calls) == 1:
        return calls[0]
    times = median_seconds({str(index): call for index, call in enumerate(calls)}, seconds)
    return calls[int(min(times, key=times.__getitem__))]


def _take_turn(call: Call, seconds: float, device: str) -> list[float]:
    synchronize = torch.cuda.synchronize if device == "cuda" else None
    times = []
    gc.disable()
    try:
        if synchronize:
            synchronize()
        now = time.perf_counter()
        deadline = now + seconds
        while not times or now < deadline:
            start = time.perf_counter()
            call()
            if synchronize:
                synchronize()
            now = time.perf_counter()
            times.append(now - start)
    finally:
        gc.enable()
    return times[1:] or times  # the first call wakes the threads and refills the caches


def _wait_for_idle_threads() -> None:
    """A library's workers spin for a while after its last call, and would take a core from the next."""
    nap = 0.005  # longer than a scheduler tick, at which other threads' time is booked
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < 0.1 * nap:
            return
