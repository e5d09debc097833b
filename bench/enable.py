"""torch.nn's own modules after `enable()`, against themselves without it and against our modules."""

import torch

import fused_rnn
from bench.cases import Case
from bench.results import Row
from bench.speed import Settings, _check, _seeded
from bench.timing import Call, median_seconds
from bench.workloads import Workload


def measure(case: Case, settings: Settings) -> Row:
    torch.set_num_threads(settings.threads)
    is_on = False

    def switched(call: Call, on: bool) -> Call:
        """Only a turn's first call throws the switch, and the timer drops that one unless it is long."""

        def run() -> object:
            nonlocal is_on
            if is_on != on:
                is_on = on
                fused_rnn.enable() if on else fused_rnn.disable()
            return call()

        return run

    try:
        with torch.inference_mode(not case.training):
            work = Workload(case, settings.device)
            plain = switched(work.torch_nn(), False)
            calls = {"ours": switched(work.torch_nn(), True), "baseline": switched(work.ours(), True)}
            _check("ours", calls["ours"], _seeded(plain), case, settings.device)
            if "torch" in settings.peers:
                calls["torch"] = plain
            times = median_seconds(calls, settings.seconds, settings.device)
    finally:
        fused_rnn.disable()
    microseconds = {name: 1e6 * seconds for name, seconds in times.items()}
    return Row(case, microseconds.pop("ours"), baseline=microseconds.pop("baseline"), peers=microseconds)
