"""Which nvcc and architectures a build takes, and what it asks pip for, on made-up machines."""

import sys

import pytest
from nvidia_stubs import Stubs, script

from build_support import nvidia
from build_support.toolkit import choose

WHEELS = (
    "nvidia-cuda-nvcc==13.0.*",
    "nvidia-nvvm==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-cccl>=13,<13.1",
)


@pytest.fixture
def stubs(tmp_path, monkeypatch):
    stubs = Stubs(tmp_path, monkeypatch)
    stubs.hide_real_programs()
    monkeypatch.setattr(nvidia, "USUAL_HOMES", [f"{tmp_path}/usual/cuda*"])
    standard = [entry for entry in sys.path if not entry.endswith("-packages")]
    monkeypatch.setattr(sys, "path", [*map(str, stubs.sites), *standard])
    return stubs


def targets(choice):
    return {flag.partition(",code=")[2] for flag in choice.gencode_flags}


@pytest.mark.parametrize(
    ("driver", "card", "on_path", "best"),
    [
        ("12.4", "9.0", ["13.0", "12.4"], "12.4"),
        ("13.0", "9.0", ["12.1", "13.0", "12.6"], "13.0"),
        ("12.4", "9.0", ["12.0", "11.8", "12.1"], "12.1"),
        ("12.4", "8.6", ["12.8", "12.2"], "12.2"),  # the driver can also compile its PTX
        ("12.2", "8.6", ["13.0", "12.6"], "12.6"),  # a later minor release's machine code runs
        ("12.8", "12.0", ["12.6", "12.9"], "12.9"),  # the only one that knows the card
    ],
)
def test_the_best_nvcc_that_the_driver_supports(stubs, driver, card, on_path, best):
    stubs.driver(driver, card)
    paths = {release: stubs.nvcc(release) for release in on_path}
    choice = choose()
    assert choice.nvcc.path == paths[best]
    assert targets(choice) == {f"sm_{card.replace('.', '')}"}
    assert not choice.missing_wheels


def test_toolkits_off_the_path_count(stubs):
    stubs.driver("12.6", "9.0")
    stubs.nvcc("13.0")
    usable = stubs.nvcc("12.6", stubs.folder / "usual/cuda-12.6")
    assert choose().nvcc.path == usable


def test_a_wrapper_leads_to_its_toolkit(stubs):
    real = stubs.nvcc("12.6", stubs.folder / "elsewhere")
    script(stubs.folder / "bin/nvcc", f'exec {real} "$@"')
    assert choose().nvcc.path == real


def test_cuda_home_wins_unless_it_cannot_serve(stubs):
    named, newest, older = stubs.nvcc("13.0", stubs.folder / "named"), stubs.nvcc("13.1"), stubs.nvcc("12.4")
    assert choose().nvcc.path == newest
    stubs.set(CUDA_HOME=stubs.folder / "named")
    assert choose().nvcc.path == named
    stubs.driver("12.4", "9.0")
    assert choose().nvcc.path == older
    assert f"{named} is CUDA 13.0, too new for the driver" in choose().remark


def test_an_nvcc_that_cannot_compile_gives_way(stubs):
    stubs.driver("13.0", "9.0")
    stubs.nvcc("12.6", error="error: unsupported GNU version")
    assert choose().missing_wheels == WHEELS
    assert "unsupported GNU version" in choose().remark
    working = stubs.nvcc("12.4")
    assert choose().nvcc.path == working


@pytest.mark.parametrize("label", ["CUDA Version", "CUDA UMD Version"])
@pytest.mark.parametrize("old_nvcc", [None, "12.0"])
def test_a_card_without_a_usable_nvcc_gets_the_wheels(stubs, label, old_nvcc):
    stubs.driver("13.2", "6.1", "8.9", label=label)
    if old_nvcc:
        stubs.nvcc(old_nvcc)
    assert nvidia.read_machine() == nvidia.Machine((13, 2), (61, 89))
    assert choose().missing_wheels == WHEELS
    fetched = stubs.wheels()
    assert (choose().nvcc.path, targets(choose()), choose().missing_wheels) == (fetched, {"sm_89"}, ())


def test_the_wheels_can_be_asked_for_without_a_card(stubs):
    stubs.set(FUSED_RNN_CUDA=1)
    assert choose().missing_wheels == WHEELS


def test_the_wheels_join_the_runtime_that_torch_brought(stubs):
    stubs.driver("13.0", "9.0")
    runtime = stubs.runtime("13.2.75")
    assert choose().missing_wheels == tuple(
        wheel.replace("13.0", "13.2").replace("13.1", "13.3") for wheel in WHEELS
    )
    stubs.wheels("13.2")
    stubs.runtime("13.5.76", is_torchs=False)  # pip drops the pin that torch's runtime meets
    assert choose().nvcc.include_flags == (f"-I{runtime}/include",)
    assert choose().nvcc.library_dirs[0] == f"{runtime}/lib"


def test_a_toolkit_is_not_mixed_with_torchs_runtime(stubs):
    runtime = stubs.runtime("13.0.96")
    stubs.nvcc("13.0")
    assert str(runtime) not in str(choose())


@pytest.mark.parametrize("answer", [None, "echo 'NVIDIA-SMI has failed'; exit 9", r"printf '\377[N/A]'"])
def test_without_a_card_nothing_is_fetched(stubs, answer):
    if answer:
        script(stubs.folder / "bin/nvidia-smi", answer)
    stubs.set(TORCH_CUDA_ARCH_LIST="7.0")  # left over from some other project
    choice = choose()
    assert not choice.nvcc and not choice.missing_wheels
    assert "FUSED_RNN_CUDA=1" in choice.remark


@pytest.mark.parametrize("setting", ["", "1"])
@pytest.mark.parametrize(
    ("driver", "card", "nvcc", "words"),
    [
        ("12.4", "9.0", None, "No nvcc was found. The driver supports CUDA 12.4"),
        ("12.4", "9.0", "13.0", "too new for the driver"),
        ("12.4", "9.0", "12.0", "older than 12.1"),
        ("11.4", "8.0", "12.4", "only CUDA 11.4"),
        ("13.0", "7.0", None, "the best card is sm_70"),
        ("12.4", "6.1", "12.4", "the best card is sm_61"),
    ],
)
def test_a_gpu_without_kernels_is_told_why(stubs, setting, driver, card, nvcc, words):
    stubs.set(FUSED_RNN_CUDA=setting)
    stubs.driver(driver, card)
    if nvcc:
        stubs.nvcc(nvcc)
    choice = choose()
    assert not choice.nvcc and not choice.missing_wheels
    assert words in choice.remark


def test_a_build_for_another_machine(stubs):
    stubs.set(FUSED_RNN_CUDA=1, TORCH_CUDA_ARCH_LIST="9.0")
    stubs.driver("12.4", "8.6")
    assert choose().missing_wheels == WHEELS
    fetched = stubs.wheels()
    assert choose().nvcc.path == fetched
    assert "will not run here" in choose().remark
    suits_both = stubs.nvcc("12.4")
    assert choose().nvcc.path == suits_both


def test_cuda_can_be_left_out(stubs):
    stubs.set(FUSED_RNN_CUDA=0)
    stubs.driver("13.0", "9.0")
    assert not choose().missing_wheels
    stubs.nvcc("13.0")
    assert not choose().nvcc


@pytest.mark.parametrize(
    ("asked", "cards", "expected"),
    [
        ("", [], "sm_75 sm_80 sm_90 compute_90"),
        ("native", ["8.6", "8.6", "7.5"], "sm_75 sm_86"),
        ("", ["8.6", "12.0"], "sm_86 sm_90 compute_90"),  # the second card is newer than nvcc
        ("7.0;8.0 9.0a+PTX", ["8.6"], "sm_80 sm_90a compute_90a"),
        ("Ampere;Ada", [], "sm_80 sm_86 sm_89"),
    ],
)
def test_the_architectures(stubs, asked, cards, expected):
    stubs.set(TORCH_CUDA_ARCH_LIST=asked)
    stubs.driver("12.8", *cards)
    stubs.nvcc("12.4")
    assert targets(choose()) == set(expected.split())


@pytest.mark.parametrize(("name", "value"), [("FUSED_RNN_CUDA", "yes"), ("TORCH_CUDA_ARCH_LIST", "7.0;sm90")])
def test_a_bad_setting_is_named(stubs, name, value):
    stubs.nvcc("13.0")
    stubs.set(**{name: value})
    with pytest.raises(SystemExit, match=f"{name}.*{value}"):
        choose()
