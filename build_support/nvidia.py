"""Finds the driver, the cards and the compilers. Not through torch: pip's may be too new for the driver."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from glob import glob
from pathlib import Path

Version = tuple[int, int]

USUAL_HOMES = ["/usr/local/cuda*", "/opt/cuda"]


def run(*command: str | Path) -> tuple[bool, str]:
    """Whether it succeeded, and what it printed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout + done.stderr


def version_after(label: str, text: str) -> Version | None:
    found = re.search(label + r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


@dataclass(frozen=True)
class Machine:
    driver: Version | None = None  # the newest CUDA that it supports
    cards: tuple[int, ...] = ()  # 86 for sm_86


def read_machine() -> Machine:
    driver = version_after(r"CUDA (?:UMD )?Version\s*:\s*", run("nvidia-smi")[1])
    listed = run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")[1]
    cards = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", listed, re.MULTILINE)}
    return Machine(driver, tuple(sorted(cards)))


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: Version
    architectures: tuple[int, ...]
    include_flags: tuple[str, ...]
    library_dirs: tuple[str, ...]
    is_named: bool  # by CUDA_HOME or CUDA_PATH

    def failure(self) -> str:
        """Why it cannot compile an empty file, if so: it may refuse the host compiler, or lack a part."""
        host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # as torch will call it
        with tempfile.TemporaryDirectory() as folder:
            empty = Path(folder, "empty.cu")
            empty.touch()
            passed, printed = run(
                self.path, "-std=c++20", *host, *self.include_flags, "-c", empty, "-o", f"{empty}.o"
            )
        lines = printed.strip().splitlines() or ["no message"]
        return "" if passed else next((line for line in lines if "error" in line), lines[-1]).strip()


def find_compilers() -> list[Nvcc]:
    """From CUDA_HOME, the whole PATH, the usual places and NVIDIA's wheels, in that order."""
    named = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)][:1]
    usual = [home for pattern in USUAL_HOMES for home in sorted(glob(pattern))]
    wheels = [home.resolve() for entry in sys.path for home in sorted(Path(entry).glob("nvidia/cu[0-9]*"))]
    folders = [f"{home}/bin" for home in named] + os.get_exec_path()
    folders += [f"{home}/bin" for home in [*usual, *wheels]]
    found: dict[Path, Nvcc] = {}
    for number, folder in enumerate(folders):
        if not (command := shutil.which("nvcc", path=folder)):
            continue
        # It may be a wrapper or a link, so ask it where its toolkit and libraries are.
        settings = run(command, "--dryrun", "probe.cu")[1]
        path = Path([folder, *re.findall(r"_HERE_=(.*)", settings)][-1]).resolve() / "nvcc"
        if path in found:
            continue
        home, version = path.parents[1], version_after("release ", run(path, "--version")[1]) or (0, 0)
        # When torch has brought the runtime of this release, pip leaves it in torch's folder, and puts the
        # latest one beside nvcc.
        record = f"nvidia_cuda_runtime-{version[0]}.{version[1]}.*"
        runtime = [other for other in wheels if home in wheels and any(other.parents[1].glob(record))][:1]
        libraries = [name for name in re.findall(r'-L([^"\s]+)', settings) if not name.endswith("stubs")]
        found[path] = Nvcc(
            path,
            version,
            architectures=tuple(map(int, re.findall(r"compute_(\d+)", run(path, "--list-gpu-arch")[1]))),
            include_flags=tuple(f"-I{other}/include" for other in runtime),
            library_dirs=(*(f"{other}/lib" for other in runtime), *libraries, f"{home}/lib"),
            is_named=number < len(named),
        )
    return list(found.values())
