"""Builds the native code with torch.utils.cpp_extension, against torch's stable ABI."""

import hashlib
import platform
import sys
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension

from build_support import toolkit

SOURCE = Path("csrc")
CXX_FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Werror=narrowing",  # as Clang has it
    "-Wno-maybe-uninitialized",  # GCC 12 warns about its own intrinsics
    "-Wno-unknown-warning-option",
    "-Wno-pass-failed",  # Clang, about loops that it unrolls only once they are inlined
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
# Only these files may hold the wider instructions; cpu/instruction_set.cpp chooses among them at run time.
ISA_FLAGS = {
    "x86_64": {
        "avx2.cpp": AVX2,
        "avx_vnni.cpp": [*AVX2, "-mavxvnni"],
        "avx512.cpp": AVX512,
        "avx512_vnni.cpp": [*AVX512, "-mavx512vnni"],
        "avx512_bf16.cpp": [*AVX512, "-mavx512bf16"],
    },
    "aarch64": {"sdot.cpp": ["-march=armv8.2-a+dotprod"]},
}.get(platform.machine(), {}) | {"portable.cpp": []}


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
    sources = [
        path
        for path in [*SOURCE.glob("cpu/**/*.cpp"), *SOURCE.glob("binding/**/*.cpp")]
        if not path.name.startswith("cuda") and (path.parent.name != "isa" or path.name in ISA_FLAGS)
    ]
    return extension("fused_rnn._C", sources, extra_compile_args=list(CXX_FLAGS))


def cuda_extension() -> Extension:
    """A second shared object with its own CUDA runtime, so it builds even under a torch without CUDA."""
    binding = [path for path in SOURCE.glob("binding/*.cpp") if path.name not in ("cpu.cpp", "module.cpp")]
    # Under a torch without CUDA, ninja is not told which headers a .cu file reads.
    headers = [path for part in ("core", "cells", "cuda") for path in sorted((SOURCE / part).rglob("*.h"))]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, headers))).hexdigest()[:16]
    nvcc_flags = ["-std=c++20", "-O3", "-UNDEBUG", "-Xcompiler=-fvisibility=hidden", f"-DHEADERS_{digest}"]
    built = extension(
        "fused_rnn._C_cuda",
        [*SOURCE.glob("cuda/**/*.cpp"), *binding],
        extra_compile_args={"cxx": list(CXX_FLAGS), "nvcc": nvcc_flags},
        extra_link_args=["-Wl,--exclude-libs,ALL"],  # keeps this runtime and torch's apart
    )
    built.libraries += ["cudart_static", "dl", "rt", "pthread"]
    return built


class Build(BuildExtension):
    """Chooses nvcc only when it is time to compile: pip also runs this file before it has fetched one."""

    def run(self) -> None:
        cpu, cuda = self.extensions
        choice = toolkit.choose()
        if choice.nvcc:
            print(f"fused_rnn: the CUDA kernels use {choice.nvcc.path}. {choice.remark}", file=sys.stderr)
            cpp_extension.CUDA_HOME = str(choice.nvcc.path.parents[1])
            cuda.extra_compile_args["nvcc"] += [*choice.nvcc.include_flags, *choice.gencode_flags]
            cuda.library_dirs += choice.nvcc.library_dirs
        elif toolkit.is_required():
            sys.exit(f"fused_rnn: FUSED_RNN_CUDA=1, but the CUDA kernels cannot be built. {choice.remark}")
        else:
            print(f"fused_rnn: building without the CUDA kernels. {choice.remark}", file=sys.stderr)
            self.extensions = [cpu]
            # An earlier build's would go into the wheel.
            Path(self.build_lib, self.get_ext_filename(cuda.name)).unlink(missing_ok=True)
        super().run()
        # pip hides what a successful build prints, so the package repeats it when it meets a GPU.
        note = Path(self.get_ext_fullpath(cpu.name)).with_name("_why_no_cuda.txt")
        note.unlink(missing_ok=True)
        if not choice.nvcc:
            note.write_text(choice.remark, encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        if ext.name == "fused_rnn._C_cuda":
            self.build_cuda(ext)
        else:
            self.build_cpu(ext)

    def build_cuda(self, ext: Extension) -> None:
        # Added only now, or torch would insist that nvcc match its own CUDA, which we do not link.
        ext.sources = sorted({*ext.sources, *map(str, SOURCE.rglob("*.cu"))})
        try:
            super().build_extension(ext)
        except Exception as error:
            raise RuntimeError("the CUDA kernels did not build; FUSED_RNN_CUDA=0 leaves them out") from error

    def build_cpu(self, ext: Extension) -> None:
        """Adds each instruction set's flags to its own file."""
        compile_together = self.compiler.compile

        def compile_by_flags(sources: list[str], extra_postargs: list[str], **options: Any) -> list[str]:
            groups: dict[tuple[str, ...], list[str]] = {}
            for source in sources:
                groups.setdefault(tuple(ISA_FLAGS.get(Path(source).name, ())), []).append(source)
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


setup(ext_modules=[cpu_extension(), cuda_extension()], cmdclass={"build_ext": Build})
