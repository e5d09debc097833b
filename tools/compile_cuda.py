"""Compiles every CUDA file for each architecture, and fails on a warning or a tile kernel's spill.

python tools/compile_cuda.py [75 80 90]

It needs nvcc and no GPU. For sm_90 it also checks the instructions in a step; step_counts says how.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from step_counts import check_steps

SOURCE = Path(__file__).resolve().parents[1] / "csrc"
TILE_KERNEL = "4cuda4tileI"  # in a mangled name
REPORT = re.compile(
    r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*\n.*Used (\d+)"
)


def check(source: Path, architecture: str, folder: str) -> bool:
    started = time.monotonic()
    command = ["nvcc", "-std=c++20", "-O3", f"-I{SOURCE}", f"-arch=sm_{architecture}", "-Werror=all-warnings"]
    command += ["-Xptxas=-v", "-cubin", str(source), "-o", f"{folder}/{source.stem}{architecture}.cubin"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    kernels = REPORT.findall(done.stdout)
    if done.returncode or not kernels:
        print(f"sm_{architecture} {source.name}: FAILED\n{done.stdout}")
        return False
    registers = max(int(used) for *_, used in kernels)
    seconds = time.monotonic() - started
    print(f"sm_{architecture} {source.name}: {len(kernels)} kernels, {registers} registers, {seconds:.0f} s")
    # An array that the compiler could not keep in registers shows as a stack frame.
    spilling = [
        name for name, stack, spilled, _ in kernels if TILE_KERNEL in name and int(stack) + int(spilled)
    ]
    for name in spilling:
        print(f"  FAILED: {name} uses local memory")
    return not spilling


def main() -> int:
    architectures = sys.argv[1:] or ["75", "80", "90"]
    jobs = [(source, name) for name in architectures for source in sorted(SOURCE.rglob("*.cu"))]
    workers = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        passed = list(pool.map(lambda job: check(*job, folder), jobs))
        if all(passed) and "90" in architectures:
            passed.append(check_steps(Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
