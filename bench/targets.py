"""What the project aims for. A run prints each target that its cases bear on, as met or missed."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench.cases import Case
from bench.integration import FUSED
from bench.results import Results, Row
from bench.serving import HOLDERS

Selector = Callable[[Case], bool]
Figure = Callable[[Row], float | None]


@dataclass(frozen=True)
class Target:
    suite: str
    text: str
    bound: float
    select: Selector = lambda case: True
    figure: Figure = lambda row: row.ratio
    summary: Callable[[list[float]], float] = min  # with max, the bound is an upper one


@dataclass(frozen=True)
class Verdict:
    target: Target
    figure: float
    cases: int
    failing: int | None  # where the bound is on every case

    @property
    def met(self) -> bool:
        return _within(self.target, self.figure)


def judge(results: Results) -> list[Verdict]:
    verdicts = []
    for target in _cpu_targets() if results.device == "cpu" else _cuda_targets():
        rows = [row for row in results.rows if target.suite == results.suite and target.select(row.case)]
        if figures := [figure for figure in map(target.figure, rows) if figure is not None]:
            failing = None if target.summary is _mean else sum(not _within(target, f) for f in figures)
            verdicts.append(Verdict(target, target.summary(figures), len(figures), failing))
    return verdicts


def _within(target: Target, figure: float) -> bool:
    return figure <= target.bound if target.summary is max else figure >= target.bound


_mean = statistics.geometric_mean
_PROPORTIONAL = 1.25  # the slack in "linear", "in proportion" and "no cliff"


def _where(**fields: object) -> Selector:
    return lambda case: all(getattr(case, name) == value for name, value in fields.items())


def is_large(case: Case) -> bool:
    return case.hidden >= 256 and case.batch >= 16 and case.steps > 1


def _cost(suite: str, text: str, bound: float, select: Selector) -> Target:
    return Target(suite, text, bound, select, lambda row: row.cost, max)


def _memory(text: str, bound: float, select: Selector) -> Target:
    return Target("memory", text, bound, select, lambda row: row.ratio and 1 / row.ratio, max)


def _twice_or_at_the_limit(row: Row) -> float | None:
    return row.ratio and max(row.ratio / 2, row.share / 0.85)


def _cpu_targets() -> Iterator[Target]:
    for cell, bound in (("lstm", 2), ("gru", 4), ("rnn", 4)):
        for group, select in (
            ("grid at T=100", _where(cell=cell, group="grid", steps=100)),
            ("random shapes", _where(cell=cell, group="random")),
        ):
            yield Target("training", f"{cell.upper()}, {group}: mean ratio", bound, select, summary=_mean)
    yield Target("training", "Every case: ratio", 1)
    yield Target(
        "training", "H >= 256, B >= 16, T > 1: share of the peak", 0.8, is_large, lambda row: row.share
    )

    yield Target("inference", "Mean ratio", 1.5, summary=_mean)
    yield Target("inference", "Every case: ratio", 1)
    yield Target("inference", "Every case: ratio / 2, or share / 85%", 1, figure=_twice_or_at_the_limit)
    yield Target("steps", "Mean ratio", 3, summary=_mean)
    yield Target("steps", "Every case: ratio", 1.3)
    yield Target("stream", "Single frames: mean ratio", 2, _where(steps=1), summary=_mean)
    yield Target("interfaces", "Every case: ratio", 1)
    yield Target("bfloat16", "H >= 256, B >= 16: speed over float32", 1.7, is_large, lambda row: 1 / row.cost)
    yield Target("bfloat16", "H >= 256, B >= 16: ratio", 1, is_large)
    yield Target("awkward", "Every case: ratio", 1)
    yield from _narrow_targets()
    yield from _scan_targets()
    yield Target("avx2", "Every case: ratio", 1)
    yield Target("integration", "Fused paths: ratio", 1, lambda case: case.variant in FUSED)
    for path, bound in (("grad", 1.5), ("vjp", 1.5), ("per_sample", 3)):
        yield _cost("derivatives", f"{path}: time over a plain training step", bound, _where(variant=path))
    ratios = {"jvp": 3, "double_backward": 3, "opacus": 10, "jacrev": 1, "stacked_weights": 1, "hessian": 1}
    for path, bound in ratios.items():
        yield Target("derivatives", f"{path}: ratio", bound, _where(variant=path))
    yield _cost("enable", "Sequences: time over our modules'", 1.15, lambda case: case.mode != "cell")
    yield Target("enable", "Every case: ratio", 1)

    costs = {"reset": 1.1, "peephole": 1.1, "recurrent_dropout": 1.1, "layer_norm": 1.35, "zoneout": 1.35}
    costs |= {"recompute": 1.4, "lengths": _PROPORTIONAL, "packed": _PROPORTIONAL}
    for option, bound in costs.items():
        yield _cost("options", f"{option}: time over the plain layer's", bound, _where(variant=option))
    yield Target("options", "CleanRL PPO: ratio to the nn.LSTM loop", 30, _where(source="CleanRL PPO"))

    yield _memory("Training: over nn.LSTM's", 0.7, _where(cell="lstm", mode="training", variant=""))
    yield _memory("With recompute: over nn.LSTM's", 0.25, _where(cell="lstm", variant="recompute"))
    yield _cost("memory", "One-layer inference: over its output", 1.25, _where(mode="inference", layers=1))
    for what in ("time", "memory"):
        yield _cost("growth", f"{what.title()} over linear growth", _PROPORTIONAL, _where(variant=what))
    yield Target("stress", "Beside a busy core: ratio", 1, _where(variant="busy_core"))
    yield Target("stress", "More threads than cores: ratio", 1, _where(variant="oversubscribed"))
    yield _cost("stress", "Denormal gradients: time over ordinary", _PROPORTIONAL, _where(variant="denormal"))


def _scan_targets() -> Iterator[Target]:
    def over(peer: str) -> Figure:
        return lambda row: row.peers[peer] / row.ours if peer in row.peers else None

    yield _cost("scan", "A hand-written LSTM: time over the built-in one's", 1.4, _where(variant="lstm"))
    for hidden, batch, bound in ((64, 16, 10), (256, 64, 2)):
        text = f"H={hidden}, B={batch}: mean speed over the Python loop"
        yield Target("scan", text, bound, _where(hidden=hidden, batch=batch), over("torch"), _mean)
    yield Target("scan", "Both sizes: mean speed over jax.lax.scan", 2, is_compared, over("jax"), _mean)
    yield _cost("scan", "mask: time over the plain layer's", 1.15, _where(variant="mask"))


def is_compared(case: Case) -> bool:
    """The two sizes at which scan's suite has every cell."""
    return (case.hidden, case.batch) in ((64, 16), (256, 64))


def _narrow_targets() -> Iterator[Target]:
    def gain(row: Row) -> float:
        return 1 / row.cost

    yield Target("tf32", "H >= 256, B >= 16: mean speed over float32", 1.6, is_large, gain, _mean)
    yield Target("tf32", "H >= 256, B >= 16: speed over float32", 1.6, is_large, gain)
    for mode in ("training", "inference"):
        lstm = _where(cell="lstm", mode=mode)
        text = f"LSTM {mode}, H >= 256, B >= 16: mean ratio"
        yield Target("tf32", text, 2, lambda case, lstm=lstm: lstm(case) and is_large(case), summary=_mean)
    for suite in ("tf32", "bf16"):
        yield Target(suite, "Every case: speed over float32, less 5% of noise", 0.95, figure=gain)
    for cell in ("lstm", "gru"):
        for kind, select in (
            ("grid at T=100", _where(cell=cell, group="grid", mode="inference")),
            ("random shapes", _where(cell=cell, group="random")),
            ("frames", _where(cell=cell, mode="stream")),
        ):
            yield Target("int8", f"{cell.upper()}, {kind}: mean ratio", 2, select, summary=_mean)
    yield Target("int8", "Every case: ratio", 1.2)

    def error_over_torch_s(row: Row) -> float | None:
        return row.errors["ours"] / row.errors["torch"] if "torch" in row.errors else None

    yield Target("int8", "Every case: error over torch's", 1, figure=error_over_torch_s, summary=max)
    yield _cost("serving", "rows: time over a Stream of that many", 1.3, _where(variant="rows"))
    for holder, bound in zip(HOLDERS, (1.1, 1.2, 0.3, 0.3), strict=True):
        yield _cost("serving", f"{holder}: memory over float32 weights", bound, _where(variant=holder))


def _cudnn_is_persistent(case: Case) -> bool:
    """Whether PyTorch asks cuDNN for a persistent kernel in every pass."""
    if case.ragged:
        return False
    return case.hidden <= (128 if case.training else 192) or (
        case.dtype == "float16"
        and case.cell != "gru"
        and case.layers == case.directions == 1
        and case.inputs % 128 == case.hidden % 128 == case.batch % 8 == 0
        and case.hidden <= 1024
        and case.batch <= 128
    )


def _bound_by_launches(case: Case) -> bool:
    return (
        not _cudnn_is_persistent(case)
        and case.batch * case.hidden <= 32768
        and case.steps >= 100
        and case.recurrent_weights * case.torch_dtype.itemsize <= 16 << 20
    )


def _cuda_targets() -> Iterator[Target]:
    for dtype in ("float16", "bfloat16", "float32"):
        for cell in ("lstm", "gru"):
            name, ours = f"{cell.upper()} {dtype}", _where(cell=cell, dtype=dtype)
            for suite in ("training", "inference"):
                for group in ("grid", "random"):
                    select = _where(cell=cell, dtype=dtype, group=group)
                    yield Target(suite, f"{name}, {group}: mean ratio", 2, select, summary=_mean)
                text = f"{name}, where cuDNN launches per step: ratio"
                yield Target(suite, text, 3, lambda case, ours=ours: ours(case) and _bound_by_launches(case))
                yield Target(suite, f"{name}, every case: ratio", 0.95, ours)
            yield _memory(f"{name}: over cuDNN's", 1, ours)
