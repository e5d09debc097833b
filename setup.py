"""Builds the native code with torch.utils.cpp_extension, against torch's stable ABI."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension, setup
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
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
# Only these files may hold the wider instructions; cpu/instruction_set.cpp chooses among them at run time.
X86_FLAGS = {"avx2.cpp": AVX2, "avx512.cpp": AVX512, "avx512_bf16.cpp": [*AVX512, "-mavx512bf16"]}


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
    kernels = [path for path in (SOURCE / "cpu").rglob("*.cpp") if is_x86 or path.name not in X86_FLAGS]
    binding = [path for path in (SOURCE / "binding").glob("*.cpp") if not path.name.startswith("cuda")]
    return extension("fused_rnn._C", kernels + binding, extra_compile_args=list(CXX_FLAGS))


class Build(BuildExtension):
    """Adds OpenMP where the compiler has it, and each instruction set's flags to its own file."""

    def build_extension(self, ext: Extension) -> None:
        if ext.name != "fused_rnn._C":
            return super().build_extension(ext)
        self.add_openmp(ext)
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

    def add_openmp(self, ext: Extension) -> None:
        probe = subprocess.run(
            [*self.compiler.compiler_cxx, "-fopenmp", "-fsyntax-only", "-xc++", "-"],
            input=b"#include <omp.h>\n",
            capture_output=True,
        )
        if probe.returncode == 0:
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        else:
            print(
                "fused_rnn: the compiler has no OpenMP, so the CPU kernels will use one thread",
                file=sys.stderr,
            )


setup(ext_modules=[cpu_extension()], cmdclass={"build_ext": Build})
