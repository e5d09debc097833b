"""Counts the sm_90 instructions of one step of the persistent tile kernels, for a plain float16 LSTM.

The planner's own launch for an H100 is followed through the SASS, once with three steps and once with
four. The difference is a step in the middle of a launch, in training. It is counted for the first warp, which
has a share in all the work: an instruction counts as often as the busiest lane comes to it, even where
a predicate turns it off. Each wait for another block counts as one look. These are not times.
"""

import re
import shutil
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

from .sass import Kernel, Thread, parse

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1] / "csrc"
SHAPES = {"block": (128, 16), "cluster": (256, 64), "grid": (768, 16)}  # H and B


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def visits(kernel: Kernel, parameters: bytes) -> Counter[int]:
    busiest: Counter[int] = Counter()
    for lane in range(32):
        busiest |= Thread(lane, parameters).run(kernel)
    return busiest


def print_step_counts(folder: Path) -> None:
    """The folder has each file's cubin for sm_90."""
    from_wheel = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin/nvdisasm"
    nvdisasm = shutil.which("nvdisasm") or shutil.which(from_wheel)
    if not nvdisasm:
        print("A step's instructions were NOT counted. That needs `pip install nvidia-cuda-nvdisasm`.")
        return
    launch = folder / "launch"
    output_of("c++", "-std=c++20", f"-I{SOURCE}", HERE / "launch.cpp", SOURCE / "cuda/plan.cpp", "-o", launch)
    print("Instructions in one step of a plain float16 LSTM on sm_90:")
    for schedule, (hidden, batch) in SHAPES.items():
        listing = output_of(nvdisasm, "--print-code", folder / f"plain_{schedule}90.cubin")
        for way in ("forward", "backward"):
            name = re.compile(rf"\S*Tile{way.title()}\S*Lstm\S*Half")
            (text,) = filter(name.match, listing.split("\n.text."))
            kernel, totals = parse(text), []
            for steps in (3, 4):
                plan, parameters = output_of(launch, schedule, hidden, batch, way, steps).split("\n")
                totals.append(visits(kernel, bytes.fromhex(parameters)).total())
            tiling = " ".join(re.findall(r"(?:blocks|rows|units)=\d+", plan))
            print(f"  {schedule:7} H={hidden} B={batch} {way:8} {totals[1] - totals[0]:4}  ({tiling})")
