"""Measurements as data, and their files."""

import dataclasses
import json
import os
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

import fused_rnn
from bench.cases import Case
from fused_rnn import _native

DIRECTORY = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Row:
    case: Case
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    baseline: float | None = None  # what the suite sets beside ours, other than a peer
    limit: float | None = None
    unit: str = "us"
    errors: dict[str, float] | None = None  # relative to float64: ours and the peers', in a narrow mode

    @property
    def ratio(self) -> float | None:
        """The best peer's figure over ours: above 1, we win."""
        return min(self.peers.values()) / self.ours if self.peers else None

    @property
    def cost(self) -> float | None:
        return self.ours / self.baseline if self.baseline else None

    @property
    def share(self) -> float | None:
        return self.limit / self.ours if self.limit else None


@dataclass(frozen=True)
class Results:
    """One suite's run."""

    suite: str
    device: str
    command: str
    machine: dict[str, str]
    rows: list[Row]

    def save(self, directory: Path) -> None:
        header = {name: value for name, value in vars(self).items() if name != "rows"}
        lines = [json.dumps(entry, separators=(",", ":")) for entry in [header, *map(_compact, self.rows)]]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{self.device}-{self.suite}.jsonl").write_text(
            "\n".join(lines) + "\n", encoding="utf-8"
        )

    @staticmethod
    def load(path: Path) -> "Results":
        header, *rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        return Results(**header, rows=[Row(**row | {"case": Case(**row["case"])}) for row in rows])


def describe_machine(device: str, threads: int) -> dict[str, str]:
    machine = {
        "processor": _processor(),
        "cores": str(usable_cores()),
        "threads": str(threads),
        "instruction set": _native.instruction_sets()[0],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "fused_rnn": fused_rnn.__version__,
        "torch": str(torch.__version__),
    }
    if device == "cuda":
        return {"gpu": torch.cuda.get_device_name(), **machine, "cudnn": str(torch.backends.cudnn.version())}
    runtimes = ("onnxruntime", "openvino")
    return machine | {name: found.version for name in runtimes for found in metadata.distributions(name=name)}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "cpu family" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def _compact(value: object) -> object:
    """Without defaults, and with four digits."""
    if dataclasses.is_dataclass(value):
        defaults = {item.name: item.default for item in dataclasses.fields(value)}
        value = {name: item for name, item in vars(value).items() if item != defaults[name]}
    if isinstance(value, dict):
        return {name: _compact(item) for name, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
