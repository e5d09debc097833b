"""Counts the sm_90 instructions of one step of the persistent tile kernels, for plain layers.

The planner's own launch for an H100 is followed through the SASS, once with three steps and once with
four. The difference is a step in the middle of a launch, in training. It is counted for the first warp, which
has a share in all the work: an instruction counts as often as the busiest lane comes to it, even where
a predicate turns it off. Each wait for another block counts as one look. These are not times.
"""

import functools
import itertools
import re
import shutil
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

from .sass import Instruction, Kernel, Thread, parse

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1] / "csrc"
SHAPES = {"block": (128, 16), "cluster": (256, 64), "grid": (768, 16)}  # H and B
PASSES = ("forward", "backward")
# How each stands in a mangled name.
CELLS = {"lstm": "LstmILb0ELb0EEE", "gru": "GruILb1EEE"}
DTYPES = {"float16": "NS0_4Half", "bfloat16": "NS0_8BFloat16", "float32": "f"}
# That a float16 LSTM's step may not grow past.
LIMITS = {
    "forward": {"block": 250, "cluster": 320, "grid": 400},
    "backward": {"block": 232, "cluster": 298, "grid": 410},
}


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def find_nvdisasm() -> str | None:
    from_wheel = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin/nvdisasm"
    return shutil.which("nvdisasm") or shutil.which(from_wheel)


@functools.cache
def listings(cubin: Path) -> list[str]:
    return output_of(find_nvdisasm(), "--print-code", "--print-instruction-encoding", cubin).split("\n.text.")


def paths(kernel: Kernel, parameters: str) -> list[list[Instruction]]:
    return [Thread(lane, bytes.fromhex(parameters)).run(kernel) for lane in range(32)]


def length(lanes: list[list[Instruction]]) -> int:
    return functools.reduce(Counter.__or__, map(Counter, lanes)).total()


def exposed_loads(path: list[Instruction]) -> int:
    """The cell's global loads, in a middle step, that are waited for before the next product is done.

    A step has a barrier on each side of its product. The exchange's loads are the strong ones. They have to
    be waited for, and that hides any earlier load on their scoreboard.
    """
    barriers = [at for at, instruction in enumerate(path) if instruction.name == "BAR"]
    pending: list[Instruction] = []
    exposed = 0
    for instruction in path[barriers[-5] : barriers[-3] + 1]:  # from one product's end to the next one's
        exposed += sum(bool(load.scoreboard & instruction.waits_for) for load in pending)
        pending = [load for load in pending if not load.scoreboard & instruction.waits_for]
        if instruction.name == "LDG" and "STRONG" in instruction.modifiers:
            pending = [load for load in pending if load.scoreboard != instruction.scoreboard]
        elif instruction.name == "LDG":
            pending.append(instruction)
    return exposed


def count_step(folder: Path, cell: str, dtype: str, schedule: str, way: str) -> tuple[int, int, str]:
    """Its instructions, its exposed loads and its tiling."""
    name = re.compile(rf"\S*Tile{way.title()}\S*{CELLS[cell]}{DTYPES[dtype]}")
    (text,) = filter(name.match, listings(folder / f"plain_{schedule}90.cubin"))
    kernel, runs = parse(text), []
    for steps in (3, 4):
        launch = output_of(folder / "launch", cell, dtype, schedule, *SHAPES[schedule], way, steps)
        plan, parameters = launch.split("\n")
        if not plan.startswith(f"{schedule}:"):
            raise RuntimeError(f"the planner gives {plan}")
        runs.append(paths(kernel, parameters))
    tiling = " ".join(re.findall(r"(?:blocks|rows|units)=\d+", plan))
    return length(runs[1]) - length(runs[0]), max(map(exposed_loads, runs[1])), tiling


def check_steps(folder: Path) -> bool:
    """Prints the counts, and fails on a long step or an exposed load. The folder has the sm_90 cubins."""
    if not find_nvdisasm():
        print("A step's instructions were NOT counted. That needs `pip install nvidia-cuda-nvdisasm`.")
        return True
    sources = HERE / "launch.cpp", SOURCE / "cuda/plan.cpp"
    output_of("c++", "-std=c++20", f"-I{SOURCE}", *sources, "-o", folder / "launch")
    print("Instructions in one step on sm_90:")
    layers, passed = list(itertools.product(CELLS, DTYPES)), True
    for (cell, dtype), schedule, way in itertools.product(layers, SHAPES, PASSES):
        count, exposed, tiling = count_step(folder, cell, dtype, schedule, way)
        hidden, batch = SHAPES[schedule]
        remark = f"  FAILED: it waits for {exposed} loads" if exposed else ""
        if (cell, dtype) == layers[0] and count > LIMITS[way][schedule]:
            remark += f"  FAILED: the limit is {LIMITS[way][schedule]}"
        passed &= not remark
        print(f"  {cell:4} {dtype:8} {schedule:7} H={hidden} B={batch} {way:8} {count:4}  ({tiling}){remark}")
    return passed
