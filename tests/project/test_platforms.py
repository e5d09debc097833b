"""Other compilers and processors. They need Debian's clang, g++-aarch64-linux-gnu and qemu-user."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fused_rnn import _native

ROOT = Path(__file__).parents[2]
WITH_OPENMP = ["-Wl,--no-as-needed", "-lgomp"]
# By DType, and then int8. A last-place difference before rounding can move a value by a whole step.
TOLERANCES = [1e-5, 1e-13, 2**-8, 2**-11, 2**-9]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64"),
]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build_layers(compiler, folder, flags):
    """With the portable kernels, which the rest of the suite holds to the reference here, and `sdot`'s."""
    only_portable = [f"-D{name}_kernels=portable_kernels" for name in ("avx2", "avx512", "avx512_bf16")]
    only_portable += [
        f"-D{name}_integers=portable_integers" for name in ("avx2", "avx_vnni", "avx512", "avx512_vnni")
    ]
    cpu = ROOT / "csrc/cpu"
    sources = [
        ROOT / "tests/project/run_layers.cpp",
        *(path for path in cpu.rglob("*.cpp") if path.parent.name != "isa"),
        cpu / "isa/portable.cpp",
    ]
    command, program = (
        [compiler, "-std=c++20", "-O3", f"-I{ROOT}/csrc", *only_portable],
        folder / "run_layers",
    )
    if "aarch64" in compiler:
        sources.append(folder / "sdot.o")
        output_of(*command, "-march=armv8.2-a+dotprod", "-c", cpu / "isa/sdot.cpp", "-o", sources[-1])
    output_of(*command, *sources, *flags, "-o", program)
    return program


@needs("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_aarch64_agrees_with_x86_and_x86_runs_without_openmp(tmp_path):
    here = output_of(build_layers("g++", tmp_path, [])).splitlines()
    program = build_layers("aarch64-linux-gnu-g++", tmp_path, WITH_OPENMP)
    assert here[0].endswith(" single-threaded")
    assert len(here) > 400
    for processor, instruction_set in (("cortex-a72", "portable"), ("neoverse-n1", "sdot")):
        there = output_of(
            "qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", program
        ).splitlines()
        assert there[0] == f"{instruction_set} threaded"
        assert_same_lines(here[1:], there[1:])


def assert_same_lines(here, there):
    for ours, theirs in zip(here, there, strict=True):
        if ours.startswith("dtype"):
            tolerance = TOLERANCES[int(ours.split()[1])]
            continue
        wanted, got = np.array(ours.split(), float), np.array(theirs.split(), float)
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


@needs("qemu-x86_64")
@pytest.mark.parametrize(("processor", "instruction_set"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_older_x86_passes_the_self_check(processor, instruction_set):
    python = ["qemu-x86_64", "-cpu", processor, sys.executable]
    if subprocess.run([*python, "-c", "import numpy"], capture_output=True).returncode:
        pytest.skip(f"NumPy itself does not run on {processor} here; is OPENBLAS_CORETYPE set?")
    installed = Path(_native.__file__).parents[1]
    printed = output_of(*python, "-m", "fused_rnn", cwd=installed)
    assert f"instruction set: {instruction_set}" in printed
    assert printed.count("on cpu: ok") == 3


@needs("clang++")
def test_a_clang_build_passes_the_numerical_tests(tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    environment = {
        **os.environ,
        "CC": "clang",
        "CXX": "clang++",
        "FUSED_RNN_CUDA": "0",
        "PYTHONPATH": str(copy),
    }
    options = {"cwd": copy, "env": environment}
    output_of(sys.executable, "setup.py", "build_ext", "--inplace", **options)
    assert "Clang" in output_of(sys.executable, "-m", "fused_rnn", **options)
    tests = [f"tests/kernels/test_{name}.py" for name in ("cpu_plans", "extreme_values", "random_problems")]
    output_of(sys.executable, "-m", "pytest", "-q", *tests, **options)
