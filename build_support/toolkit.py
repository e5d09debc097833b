"""Chooses the CUDA compiler and the architectures, or says why there will be no CUDA kernels."""

import os
import platform
import re
import shlex
import sys
from dataclasses import dataclass, replace
from importlib import metadata

from .nvidia import Machine, Nvcc, Version, find_compilers, read_machine, version_after

OLDEST_NVCC = (12, 1)  # for st.async
OLDEST_CARD = 75
WHEELS_RELEASE = (13, 0)
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
NAMED_ARCHITECTURES = {
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


@dataclass(frozen=True)
class Choice:
    nvcc: Nvcc | None = None
    gencode_flags: tuple[str, ...] = ()
    missing_wheels: tuple[str, ...] = ()  # with these installed there would be an nvcc
    remark: str = ""  # without an nvcc, the cause and the cure; with one, a warning


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def is_required() -> bool:
    return os.environ.get("FUSED_RNN_CUDA") == "1"


def asked_architectures() -> str:
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return "" if asked == "native" else asked


def wheels_release() -> Version:
    """A CUDA torch pins the runtime's wheel, and pip refuses a build requirement that conflicts with it."""
    try:
        return version_after("^", metadata.version("nvidia-cuda-runtime")) or WHEELS_RELEASE
    except metadata.PackageNotFoundError:
        return WHEELS_RELEASE


def compiler_wheels() -> tuple[str, ...]:
    """The wheels of cuda-toolkit[nvcc,cccl], all of one release.

    They are named singly because a CUDA torch brings cuda-toolkit along, and pip then takes a build
    requirement on it as met, whatever its extras.
    """
    major, minor = wheels_release()
    parts = ["nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime"]
    cccl = f"nvidia-cuda-cccl>={major},<{major}.{minor + 1}"  # not every release has its own
    return (*(f"{part}=={major}.{minor}.*" for part in parts), cccl)


def listed_flags(nvcc: Nvcc, architectures: str) -> set[str]:
    """For as much of a list in TORCH_CUDA_ARCH_LIST's form as this nvcc and the kernels support."""
    numbers = re.sub(r"[A-Z][a-z]+", lambda name: NAMED_ARCHITECTURES.get(name[0], ""), architectures)
    return {
        f"-gencode=arch=compute_{major}{minor}{suffix},code={kind}_{major}{minor}{suffix}"
        for major, minor, suffix, ptx in re.findall(r"(\d+)\.(\d)([af]?)(\+PTX)?", numbers)
        if int(major + minor) in nvcc.architectures and int(major + minor) >= OLDEST_CARD
        for kind in (["sm", "compute"] if ptx else ["sm"])
    }


def as_list(cards: tuple[int, ...]) -> str:
    return " ".join(dotted(divmod(card, 10)) for card in cards)


def gencode_flags(nvcc: Nvcc, machine: Machine) -> tuple[str, ...]:
    """For TORCH_CUDA_ARCH_LIST, else the cards present, else the defaults."""
    if asked := asked_architectures():
        if flags := listed_flags(nvcc, asked):
            return tuple(sorted(flags))
        sys.exit(f"fused_rnn: TORCH_CUDA_ARCH_LIST={asked} has nothing from 7.5 on that {nvcc.path} knows")
    wanted = as_list(machine.cards) or DEFAULT_ARCHITECTURES
    if any(card >= 90 and card not in nvcc.architectures for card in machine.cards):
        wanted += " 9.0+PTX"  # the driver compiles it for a card that is newer than nvcc
    return tuple(sorted(listed_flags(nvcc, wanted) or listed_flags(nvcc, DEFAULT_ARCHITECTURES)))


def rank(nvcc: Nvcc, machine: Machine) -> tuple[bool, int, bool, Version]:
    """A driver runs a later minor release's machine code, but not its PTX, so an earlier one is safer."""
    coverage = len(listed_flags(nvcc, asked_architectures() or as_list(machine.cards)))
    return nvcc.is_named, coverage, nvcc.version <= (machine.driver or nvcc.version), nvcc.version


def objection(nvcc: Nvcc, machine: Machine) -> str:
    if (0, 0) < nvcc.version < OLDEST_NVCC:
        return f"{nvcc.path} is CUDA {dotted(nvcc.version)}, older than {dotted(OLDEST_NVCC)}"
    if machine.driver and nvcc.version[0] > machine.driver[0]:
        return f"{nvcc.path} is CUDA {dotted(nvcc.version)}, too new for the driver"
    failure = nvcc.failure()
    return failure and f"{nvcc.path} cannot compile ({failure})"


def unfitness(machine: Machine) -> str:
    """Why no build could run on this machine, if so."""
    if machine.cards and max(machine.cards) < OLDEST_CARD:
        return f"The kernels need sm_{OLDEST_CARD} or later, and the best card is sm_{max(machine.cards)}."
    if machine.driver and machine.driver[0] < OLDEST_NVCC[0]:
        return f"The driver supports only CUDA {dotted(machine.driver)}. Update it to one for CUDA 12 or 13."
    return ""


def without_compiler(machine: Machine, objections: list[str]) -> Choice:
    cause = f"No usable nvcc was found: {'; '.join(objections)}." if objections else "No nvcc was found."
    if machine.driver and machine.driver[0] < (needed := wheels_release()[0]):
        return Choice(
            remark=f"{cause} The driver supports CUDA {dotted(machine.driver)}, and NVIDIA's compiler wheels "
            f"need {needed}. Update the driver, or set CUDA_HOME to a CUDA {machine.driver[0]} toolkit "
            f"({dotted(OLDEST_NVCC)} at least)."
        )
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return Choice(remark=f"{cause} NVIDIA's compiler wheels do not serve this platform.")
    if not machine.cards and not is_required():
        return Choice(remark=f"{cause} nvidia-smi showed no card. FUSED_RNN_CUDA=1 fetches nvcc anyway.")
    wheels = compiler_wheels()
    return Choice(
        missing_wheels=wheels,
        remark=f"{cause} Set CUDA_HOME to a toolkit that works with your C++ compiler, or, for a build "
        f"without isolation, first run `pip install {shlex.join(wheels)}`.",
    )


def choose_for(machine: Machine) -> Choice:
    if remark := unfitness(machine):
        return Choice(remark=remark)
    objections: list[str] = []
    for nvcc in sorted(find_compilers(), key=lambda nvcc: rank(nvcc, machine), reverse=True):
        if not (found := objection(nvcc, machine)):
            passed_over = f"Passed over: {'; '.join(objections)}." if objections else ""
            return Choice(nvcc, gencode_flags(nvcc, machine), remark=passed_over)
        objections.append(found)
    return without_compiler(machine, objections)


def choose() -> Choice:
    setting = os.environ.get("FUSED_RNN_CUDA", "")
    if setting not in ("", "0", "1"):
        sys.exit(f"fused_rnn: FUSED_RNN_CUDA must be 0, 1 or unset, not {setting!r}")
    if setting == "0":
        return Choice(remark="FUSED_RNN_CUDA=0 was set.")
    here = choose_for(read_machine())
    if here.nvcc or here.missing_wheels or not (is_required() and asked_architectures()):
        return here
    # The two variables together describe a build in full, so it may be meant for another machine.
    elsewhere = choose_for(Machine())
    return (
        replace(elsewhere, remark=f"They will not run here. {here.remark}") if elsewhere.nvcc else elsewhere
    )
