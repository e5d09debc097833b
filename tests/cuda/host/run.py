"""Runs tests with the CUDA backend's own source in place of the CPU's, under AddressSanitizer and UBSan.

python tests/cuda/host/run.py [pytest's arguments]

Without arguments it runs the tests that are written for it. Most others in tests/ work too.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from torch.utils.cpp_extension import include_paths, library_paths

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "cuda_host"
DEFAULT_TESTS = [
    "-q",
    *(
        f"tests/cuda/test_cuda_{name}.py"
        for name in ("schedules", "planner", "proofs", "timing", "hooks", "scan")
    ),
]

# The sanitizer does not follow fibers from stack to stack, so it is told to leave stacks alone.
SANITIZE = "-fsanitize=address,alignment,bounds,shift,signed-integer-overflow -fno-sanitize-recover"
KERNEL_FLAGS = f"-O1 -g1 {SANITIZE} --param=asan-stack=0"
FLAGS = {
    "machine.cpp": "-O2 -fcf-protection=none",
    "formats.cpp": "-O3",
    "module.cpp": "-O0",
    "validate.cpp": "-O0",
    "layout.cpp": "-O0",
}


def build():
    sources = [*(ROOT / "csrc/cuda/kernels").glob("*.cu"), *(ROOT / "csrc/cuda").glob("*.cpp")]
    sources += [
        *HERE.glob("*.cpp"),
        *(ROOT / "csrc/binding" / name for name in ("validate.cpp", "layout.cpp", "program.cpp")),
    ]
    # This folder comes first, so its cuda/primitives hide the real ones.
    includes = [HERE, ROOT / "csrc", pybind11.get_include(), *include_paths(), sysconfig.get_path("include")]
    common = (
        "-std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -DTORCH_TARGET_VERSION=0x020a000000000000 "
    )
    common += " ".join(f"-I'{path}'" for path in includes)
    lines = [
        f"rule compile\n  command = g++ {common} $flags -MMD -MF $out.d -xc++ -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = g++ -shared {SANITIZE} $in -L'{library_paths()[0]}' -ltorch_cpu -o $out",
        *(
            f"build {path.name}.o: compile {os.path.relpath(path, BUILD)}\n"
            f"  flags = {FLAGS.get(path.name, KERNEL_FLAGS)}"
            for path in sources
        ),
        f"build cuda_on_host.so: link {' '.join(f'{path.name}.o' for path in sources)}\n",
    ]
    BUILD.mkdir(parents=True, exist_ok=True)
    (BUILD / "build.ninja").write_text("\n".join(lines))
    subprocess.run(
        ["ninja", "--quiet", "-C", BUILD, "-j", os.environ.get("MAX_JOBS", str(os.cpu_count()))], check=True
    )


def main():
    build()
    # libstdc++ must be there from the start for the sanitizer to find its exception handling.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        "PYTHONPATH": os.pathsep.join([str(BUILD), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    # A sanitizer's report goes to the real stderr, which pytest must therefore leave alone.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "host_plugin",
        "--capture=sys",
        *(sys.argv[1:] or DEFAULT_TESTS),
    ]
    sys.exit(subprocess.run(command, env=environment, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
