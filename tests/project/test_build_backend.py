"""The hooks that pip calls, on a copy of the project, with stubs for the compilers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from nvidia_stubs import Stubs

import fused_rnn

ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys, types, torch
from build_support import backend, nvidia

def refuse(*arguments):
    raise RuntimeError("The NVIDIA driver on your system is too old")

torch.cuda.device_count = lambda: 1  # as the torch that pip builds with behaves under a CUDA 12 driver
torch.cuda.get_device_capability = torch.cuda.get_device_properties = torch.cuda._lazy_init = refuse
nvidia.USUAL_HOMES, nvidia.sys = [], types.SimpleNamespace(path={sites})
hooks = [getattr(backend, name) for name in sys.argv[1:]]
results = [hook() if hook.__name__.startswith("get") else hook("dist") for hook in hooks]
print("\\n" + json.dumps(results))
"""
NINJA = shutil.which("ninja", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


class Project(Stubs):
    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.hide_real_programs()
        self.set(TORCH_DONT_CHECK_COMPILER_ABI=1)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        (folder / "bin/ninja").symlink_to(NINJA)
        self.root = folder / "project"
        for name in ["build_support", "csrc", "fused_rnn"]:
            shutil.copytree(ROOT / name, self.root / name, ignore=shutil.ignore_patterns("*.so", "_why_*"))
        for name in ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]:
            shutil.copy(ROOT / name, self.root)

    def run(self, *hooks):
        program = PROGRAM.format(sites=list(map(str, self.sites)))
        command = [sys.executable, "-c", program, *hooks]
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True)

    def call(self, *hooks):
        done = self.run(*hooks)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    def wheel(self):
        """Its files, by their names up to the first dot."""
        with zipfile.ZipFile(self.root / "dist" / self.call("build_wheel")[0]) as archive:
            return {name.split(".")[0]: archive.read(name).decode() for name in archive.namelist()}

    def command_for(self, word):
        return [line for line in self.log.read_text().splitlines() if word in line][-1]


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def test_building_again_follows_the_machine(project):
    project.driver("12.4", "8.6")
    project.nvcc("13.0")
    usable = project.nvcc("12.4")
    assert "fused_rnn/_C_cuda" in project.wheel()
    assert project.command_for("runtime.cu").startswith(str(usable))
    assert "code=sm_86" in project.command_for("runtime.cu")

    project.driver("12.4", "9.0")
    assert "fused_rnn/_why_no_cuda" not in project.wheel()
    assert "code=sm_90" in project.command_for("runtime.cu")

    usable.unlink()
    files = project.wheel()
    assert "fused_rnn/_C" in files and "fused_rnn/_C_cuda" not in files
    assert "too new for the driver" in files["fused_rnn/_why_no_cuda"]


def test_from_an_sdist_with_fetched_wheels(project):
    project.set(FUSED_RNN_CUDA=1)
    kinds = [f"get_requires_for_build_{kind}" for kind in ("sdist", "wheel", "editable")]
    for_sdist, for_wheel, for_editable, sdist = project.call(*kinds, "build_sdist")
    assert not any("nvidia" in requirement for requirement in for_sdist)
    assert any("nvidia-cuda-nvcc" in requirement for requirement in for_wheel)
    assert for_editable == for_wheel

    with tarfile.open(project.root / "dist" / sdist) as archive:
        archive.extractall(project.folder, filter="data")
    project.root = project.folder / sdist.removesuffix(".tar.gz")
    fetched, runtime = project.wheels(), project.runtime("13.0.96")
    files = project.wheel()
    assert project.command_for("runtime.cu").startswith(str(fetched))
    assert f"-I{runtime}/include" in project.command_for("runtime.cu")
    assert f"-L{runtime}/lib" in files["fused_rnn/_C_cuda"]
    modules = {str(path.relative_to(ROOT).with_suffix("")) for path in ROOT.glob("fused_rnn/**/*.py")}
    assert modules <= files.keys()
    assert not any(name.startswith("build_support") for name in files)


def test_without_isolation_the_wheels_are_named(project):
    project.driver("13.0", "9.0")
    done = project.run("build_editable")
    assert done.returncode == 0
    assert "building without the CUDA kernels" in done.stderr

    real = Path(fused_rnn._C.__file__)
    shutil.copy(real, project.root / "fused_rnn" / real.name)  # over what the stub wrote
    # Without `site`, an editable install cannot lend the copy its CUDA kernels.
    program = f"import sys; sys.path += {sys.path}; import fused_rnn._cuda_backend as b; print(b.status())"
    status = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=project.root, text=True)
    assert "No nvcc was found" in status
    assert "pip install 'nvidia-cuda-nvcc==" in status


def test_insisting_on_cuda_fails_before_anything_is_compiled(project):
    project.set(FUSED_RNN_CUDA=1)
    project.driver("12.4", "9.0")
    done = project.run("build_wheel")
    assert done.returncode != 0
    assert "FUSED_RNN_CUDA=1, but the CUDA kernels cannot be built" in done.stderr
    assert "The driver supports CUDA 12.4" in done.stderr
    assert not project.log.read_text()
