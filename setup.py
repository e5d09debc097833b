"""Builds the native code with torch.utils.cpp_extension, against torch's stable ABI."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension

SOURCE = Path("csrc")
CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wno-maybe-uninitialized",  # GCC 12 warns about its own intrinsics
    "-Wno-unknown-warning-option",
    "-Wno-pass-failed",  # Clang, about loops that it unrolls only once they are inlined
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
# Only these files may hold the wider instructions; cpu/instruction_set.cpp chooses among them at run time.
X86_FLAGS = {"avx2.cpp": AVX2, "avx512.cpp": AVX512, "avx512_bf16.cpp": [*AVX512, "-mavx512bf16"]}

DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
NAMED_ARCHITECTURES = {
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


def extension(name: str, sources: list[Path], **options: Any) -> Extension:
    built = CppExtension(
        name,
        sorted(map(str, sources)),
        # pybind11 comes first because the copy in torch 2.11 refuses the stable ABI.
        include_dirs=[pybind11.get_include(), str(SOURCE.resolve())],
        depends=sorted(map(str, SOURCE.rglob("*.h"))),
        **options,
    )
    built.libraries = ["torch_cpu"]  # the others tie the binary to one version of torch
    return built


def cpu_extension() -> Extension:
    is_x86 = platform.machine() == "x86_64"
    sources = [
        path
        for path in [*SOURCE.glob("cpu/**/*.cpp"), *SOURCE.glob("binding/**/*.cpp")]
        if not path.name.startswith("cuda") and (is_x86 or path.name not in X86_FLAGS)
    ]
    return extension("fused_rnn._C", sources, extra_compile_args=list(CXX_FLAGS))


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def find_nvcc() -> str | None:
    if os.environ.get("FUSED_RNN_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else []
    nvcc = next(filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc and "c++20" not in output_of(nvcc, "--help"):
        print(f"fused_rnn: building without CUDA, because {nvcc} is older than CUDA 12", file=sys.stderr)
        return None
    return nvcc


def gencode_flags(nvcc: str) -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, else the cards present, else the defaults."""
    supported = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))

    def flags_for(architectures: str) -> list[str]:
        flags = set()
        for major, minor, suffix, ptx in re.findall(r"(\d+)\.(\d)([af]?)(\+PTX)?", architectures):
            if major + minor in supported and int(major + minor) >= 75:
                name = major + minor + suffix
                flags |= {
                    f"-gencode=arch=compute_{name},code={kind}_{name}"
                    for kind in ["sm", "compute"][: 1 + bool(ptx)]
                }
        return sorted(flags)

    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if asked and asked != "native":
        if flags := flags_for(
            re.sub(r"[A-Z][a-z]+", lambda name: NAMED_ARCHITECTURES.get(name[0], ""), asked)
        ):
            return flags
        sys.exit(f"fused_rnn: TORCH_CUDA_ARCH_LIST={asked} has nothing from 7.5 on that {nvcc} can compile")
    cards = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    present = " ".join(f"{major}.{minor}" for major, minor in cards)
    if not present and shutil.which("nvidia-smi"):  # the torch that pip builds with may not see them
        present = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return flags_for(present) or flags_for(DEFAULT_ARCHITECTURES)


def cuda_extensions() -> list[Extension]:
    """A second shared object with its own CUDA runtime, so it builds even under a torch without CUDA."""
    nvcc = find_nvcc()
    if not nvcc:
        return []
    # nvcc may be a wrapper or a link, so ask it where its toolkit and libraries are.
    settings = output_of(nvcc, "--dryrun", "probe.cu")
    here = re.findall(r"_HERE_=(.*)", settings)
    cpp_extension.CUDA_HOME = str(Path(here[-1] if here else Path(nvcc).parent).parent)
    libraries = [path for path in re.findall(r'-L([^"\s]+)', settings) if not path.endswith("stubs")]
    # Under a torch without CUDA, ninja is not told which headers a .cu file reads.
    headers = [path for part in ("core", "cells", "cuda") for path in sorted((SOURCE / part).rglob("*.h"))]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, headers))).hexdigest()[:16]
    nvcc_flags = ["-std=c++20", "-O3", "-UNDEBUG", "-Xcompiler=-fvisibility=hidden", f"-DHEADERS_{digest}"]
    binding = [path for path in SOURCE.glob("binding/*.cpp") if path.name not in ("cpu.cpp", "module.cpp")]
    built = extension(
        "fused_rnn._C_cuda",
        [*SOURCE.glob("cuda/**/*.cpp"), *binding],
        extra_compile_args={"cxx": list(CXX_FLAGS), "nvcc": nvcc_flags + gencode_flags(nvcc)},
        extra_link_args=["-Wl,--exclude-libs,ALL"],  # keeps this runtime and torch's apart
        library_dirs=[*libraries, f"{cpp_extension.CUDA_HOME}/lib"],
    )
    built.libraries += ["cudart_static", "dl", "rt", "pthread"]
    return [built]


class Build(BuildExtension):
    """Adds each instruction set's flags to its own file."""

    def build_extension(self, ext: Extension) -> None:
        if ext.name == "fused_rnn._C_cuda":
            # Added only now, or torch would insist that nvcc match its own CUDA, which we do not link.
            ext.sources = sorted({*ext.sources, *map(str, SOURCE.rglob("*.cu"))})
            try:
                return super().build_extension(ext)
            except Exception as error:
                raise RuntimeError(
                    "the CUDA kernels did not build; FUSED_RNN_CUDA=0 leaves them out"
                ) from error
        compile_together = self.compiler.compile

        def compile_by_flags(sources: list[str], extra_postargs: list[str], **options: Any) -> list[str]:
            groups: dict[tuple[str, ...], list[str]] = {}
            for source in sources:
                groups.setdefault(tuple(X86_FLAGS.get(Path(source).name, ())), []).append(source)
            objects = []
            for number, (flags, group) in enumerate(groups.items()):
                # A folder each, or ninja would forget one group's headers while it builds the next.
                options["output_dir"] = str(Path(self.build_temp) / f"cpu{number}")
                objects += compile_together(group, extra_postargs=[*extra_postargs, *flags], **options)
            return objects

        self.compiler.compile = compile_by_flags
        try:
            super().build_extension(ext)
        finally:
            self.compiler.compile = compile_together


setup(ext_modules=[cpu_extension(), *cuda_extensions()], cmdclass={"build_ext": Build})
