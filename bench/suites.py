"""The suites: which cases each one has, and how it measures them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from bench import derivatives, enable, integration, memory, narrow, scan, serving, speed
from bench.cases import CELLS, CLEANRL, Case, grid, published, random_shapes
from bench.own_cells import FAMILIES, HEADS
from bench.results import Row
from bench.speed import Settings
from bench.workloads import INTERFACES, OPTIONS, has_option

MODES = ("training", "inference")


@dataclass(frozen=True)
class Shapes:
    """Where the suites get their shapes. The user's own, if any, replace all others."""

    device: str
    seed: int = 0
    random_count: int = 24
    custom: tuple[Case, ...] = ()

    def random(self) -> list[Case]:
        return random_shapes(self.device, self.seed, self.random_count)

    def standard(self, mode: str) -> list[Case]:
        return self.choose(grid(self.device) + self.random(), [mode], published(self.device, mode))

    def choose(self, cases: Iterable[Case], modes: Iterable[str], models: Iterable[Case] = ()) -> list[Case]:
        shapes = list(self.custom or cases)
        chosen = [replace(case, mode=mode) for mode in modes for case in shapes]
        return chosen if self.custom else [*chosen, *models]


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Callable[[Shapes], list[Case]]
    measure: Callable[[Case, Settings], Row] = speed.measure
    peers: tuple[str, ...] = ("torch",)
    baseline: str = ""
    devices: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[str, ...] = ()  # where the suite is about these, and so ignores --dtype
    environment: dict[str, str] = field(default_factory=dict)  # for a process of its own


def _square(*sizes: tuple[int, int, int], cells: Iterable[str] = CELLS) -> list[Case]:
    return [Case(cell, steps, batch, hidden, hidden) for cell in cells for steps, batch, hidden in sizes]


def _inference(shapes: Shapes) -> list[Case]:
    # The CPU has a suite for single steps
    return [case for case in shapes.standard("inference") if case.steps > 1 or shapes.device == "cuda"]


def _frames(shapes: Shapes, mode: str) -> list[Case]:
    frames = [replace(case, steps=1, directions=1) for case in shapes.standard("stream")]
    if mode == "cell":
        frames = [replace(case, layers=1) for case in frames]
    return [replace(case, mode=mode) for case in dict.fromkeys(frames)]


def _stream(shapes: Shapes) -> list[Case]:
    chunks = _square((4, 1, 64), (4, 1, 256), (16, 1, 128), (8, 4, 512))
    return _frames(shapes, "stream") + ([] if shapes.custom else shapes.choose(chunks, ["stream"]))


def _interfaces(shapes: Shapes) -> list[Case]:
    sizes = _square((1, 1, 64), (1, 16, 512), (100, 16, 128), cells=["lstm", "gru"]) + shapes.random()[:6]
    return [replace(case, variant=way) for way in INTERFACES for case in shapes.choose(sizes, ["inference"])]


def _bfloat16(shapes: Shapes) -> list[Case]:
    sizes = _square((100, 16, 64), (100, 1, 512), (100, 64, 256), (100, 16, 512), (100, 32, 1024))
    return shapes.choose(sizes + shapes.random()[:6], MODES)


def _awkward(shapes: Shapes) -> list[Case]:
    transposed = _square((1, 1, 512), (1, 16, 512), (1, 4, 64), (100, 16, 256)) + shapes.random()[:9]
    tiny = _square((20, 20000, 1), (50, 1000, 4), (100, 256, 18), (100, 32, 8))
    wide = [Case(cell, *sizes, 20000, 1) for cell in CELLS for sizes in ((20, 16), (1, 64), (100, 1))]
    kinds = {"transposed": transposed, "tiny": tiny, "wide": wide}
    cases = [
        replace(case, variant=kind) for kind, some in kinds.items() for case in shapes.choose(some, MODES)
    ]
    steps = shapes.choose(_square((1, 1, 1024), (1, 16, 512), (1, 64, 1024)), ["training"])
    return cases + [replace(case, steps=1, variant="one_step") for case in steps]


def _measure_awkward(case: Case, settings: Settings) -> Row:
    return speed.measure(replace(case, dtype="bfloat16") if case.variant == "one_step" else case, settings)


def _switch(shapes: Shapes, precision: str) -> list[Case]:
    sizes = [(100, batch, hidden) for hidden in (256, 512, 1024) for batch in (16, 64)]
    others = (
        _square((100, 1, 512), (100, 16, 64), (100, 16, 128), (1, 64, 512), cells=["lstm"])
        + shapes.random()[:12]
    )
    cases = (
        _square(*sizes, cells=["lstm", "gru"]) + others
        if precision == "tf32"
        else _square(*sizes[:4], cells=["lstm"]) + others[:7]
    )
    return [replace(case, variant=precision) for case in shapes.choose(cases, MODES)]


def _int8(shapes: Shapes) -> list[Case]:
    frames = [case for case in _frames(shapes, "stream") if case.group != "random"]
    sequences = [case for case in _inference(shapes) if not case.variant]
    return [
        replace(case, variant="int8") for case in sequences + frames if case.cell != "rnn"
    ]  # as the peers


def _serving(shapes: Shapes) -> list[Case]:
    sizes = [(1, rows, hidden) for hidden in (64, 256, 1024) for rows in (1, 4, 40)]
    some = shapes.choose(_square(*sizes, cells=["lstm", "gru"]), ["stream"])
    large = shapes.choose([Case("lstm", 1, 1, 768, 768, 2), Case("gru", 1, 1, 300, 500)], ["stream"])
    return [replace(case, steps=1, directions=1, variant="rows") for case in some] + [
        replace(case, steps=1, batch=1, directions=1, variant=holder)
        for holder in serving.HOLDERS
        for case in large
    ]


def _options(shapes: Shapes) -> list[Case]:
    sizes = _square((100, 16, 64), (100, 64, 256), cells=["lstm", "gru"]) + shapes.random()[:2]
    cases = [
        replace(case, variant=option, layers=1, directions=1)  # what the users' loops can do
        for case in shapes.choose(sizes, ["training"])
        for option in OPTIONS
        if has_option(case.cell, option)
    ]
    return cases if shapes.custom else [*cases, CLEANRL]


def _memory(shapes: Shapes) -> list[Case]:
    cases = shapes.choose(_square((1000, 32, 128), (400, 64, 512), cells=["lstm", "gru"]), MODES)
    return cases + [replace(case, variant="recompute") for case in cases if case.training]


def _growth(shapes: Shapes) -> list[Case]:
    cases = shapes.choose(_square((100, 64, 128), cells=["lstm", "gru"]), MODES)
    return [
        replace(case, steps=10 * case.steps, variant=what) for what in ("time", "memory") for case in cases
    ]


def _against_a_tenth(case: Case, settings: Settings) -> Row:
    tenth = replace(case, steps=case.steps // 10)
    if case.variant == "time":
        return speed.measure(case, settings, tenth, repeats=10)
    whole, part = (memory.peak_megabytes(size, settings) for size in (case, tenth))
    return Row(case, whole, baseline=10 * part, unit="MB")


def _stress(shapes: Shapes) -> list[Case]:
    cases = shapes.choose(_square((100, 1, 512), (100, 16, 64), (50, 32, 512), cells=["lstm", "gru"]), MODES)
    crowded = [replace(case, variant=crowd) for crowd in ("busy_core", "oversubscribed") for case in cases]
    long = shapes.choose(_square((1000, 16, 64)), ["training"])
    return crowded + [replace(case, variant="denormal") for case in long]


def _avx2(shapes: Shapes) -> list[Case]:
    sizes = _square((100, 1, 256), (100, 16, 32), (100, 16, 128), (100, 64, 256), (100, 16, 512))
    return shapes.choose(sizes + shapes.random()[:6], MODES)


def _integration(shapes: Shapes) -> list[Case]:
    cases = shapes.choose(_square((50, 16, 64), (50, 32, 256)), ["training"])
    return [replace(case, variant=path) for path in integration.PATHS for case in cases]


def _derivatives(shapes: Shapes) -> list[Case]:
    cases = shapes.choose(_square((100, 16, 64), (100, 32, 128), (50, 32, 256)), ["training"])
    return [replace(case, variant=path) for path in derivatives.PATHS for case in cases]


def _enable(shapes: Shapes) -> list[Case]:
    sequences = _square((100, 1, 32), (100, 16, 64), (100, 16, 128), (50, 32, 256)) + shapes.random()[:6]
    steps = shapes.choose(_square((1, 1, 32), (1, 16, 128), (1, 64, 512)), ["cell"])
    return shapes.choose(sequences, MODES) + [replace(c, steps=1, layers=1, directions=1) for c in steps]


def _scan(shapes: Shapes) -> list[Case]:
    sizes = shapes.choose(_square((100, 16, 64), (100, 64, 256)), ["training"])
    others = shapes.choose(
        _square((100, 32, 128), (100, 16, 512), (100, 4, 96), cells=["lstm"]), ["training"]
    )
    own = [replace(case, variant=name) for case in sizes for name in FAMILIES[case.cell]]
    own += [replace(case, variant="lstm") for case in others if not shapes.custom]
    own = [replace(c, layers=1, directions=1) for c in own if c.variant != "slstm" or c.hidden % HEADS == 0]
    masked = shapes.choose(
        _square((100, 16, 64), (100, 32, 128), (100, 64, 256), cells=["lstm", "gru"]), MODES
    )
    return own + [replace(case, variant="mask") for case in masked]


CPU = ("cpu",)
SUITES = {
    "training": Suite("Training", lambda shapes: shapes.standard("training")),
    "inference": Suite("Inference over sequences", _inference, peers=speed.PEERS),
    "steps": Suite(
        "Single steps", lambda shapes: _frames(shapes, "cell") + _frames(shapes, "inference"), devices=CPU
    ),
    "stream": Suite(
        "Stream",
        _stream,
        peers=("onnxruntime",),
        devices=CPU,
        dtypes=("float32",),
    ),
    "interfaces": Suite("Other ways to call a layer", _interfaces, devices=CPU, dtypes=("float32",)),
    "bfloat16": Suite(
        "bfloat16",
        _bfloat16,
        speed.against_float32,
        speed.PEERS,
        baseline="float32",
        devices=CPU,
        dtypes=("bfloat16",),
    ),
    "awkward": Suite(
        "Awkward shapes and layouts", _awkward, _measure_awkward, devices=CPU, dtypes=("float32",)
    ),
    **{
        precision: Suite(
            f"fp32_precision = {precision}",
            partial(_switch, precision=precision),
            narrow.measure_switch,
            baseline="float32",
            devices=CPU,
            dtypes=("float32",),
        )
        for precision in ("tf32", "bf16")
    },
    "int8": Suite(
        "int8",
        _int8,
        narrow.measure_int8,
        ("torch", "onnxruntime"),
        baseline="float32",
        devices=CPU,
        dtypes=("float32",),
    ),
    "serving": Suite(
        "A Stream for many clients",
        _serving,
        serving.measure,
        (),
        baseline="plain",
        devices=CPU,
        dtypes=("float32",),
    ),
    "options": Suite("Options", _options, speed.against_plain, baseline="plain", dtypes=("float32",)),
    "scan": Suite(
        "Cells of one's own, and mask", _scan, scan.measure, ("torch", "jax"), "built-in", dtypes=("float32",)
    ),
    "memory": Suite("Peak memory", _memory, memory.measure, baseline="output"),
    "growth": Suite("Ten times the length", _growth, _against_a_tenth, (), baseline="linear", devices=CPU),
    "stress": Suite("Under stress", _stress, speed.under_stress, baseline="plain", devices=CPU),
    "integration": Suite(
        "Inside PyTorch's tools",
        _integration,
        integration.measure,
        baseline="plain",
        devices=CPU,
        dtypes=("float32",),
    ),
    "derivatives": Suite(
        "torch.func, double backward and Opacus",
        _derivatives,
        derivatives.measure,
        baseline="plain",
        devices=CPU,
        dtypes=("float32",),
    ),
    "enable": Suite("torch.nn's classes after enable()", _enable, enable.measure, baseline="our modules"),
    "avx2": Suite(
        "Held to AVX2",
        _avx2,
        peers=("torch", "openvino"),  # ONNX Runtime has no such switch
        devices=CPU,
        environment={
            "FUSED_RNN_ISA": "avx2",
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        },
    ),
}
