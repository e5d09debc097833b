"""Each way to install, into a new environment. These download packages and compile, for minutes each."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from nvidia_stubs import Stubs

from build_support.nvidia import find_compilers, run

ROOT = Path(__file__).parents[2]
BUILD_TOOLS = ["numpy", "ninja", "pybind11", "setuptools>=77"]

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder, *packages):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.pip("install", *packages)

    def python(self, *arguments, cuda=False):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self.folder}/venv/bin{os.pathsep}{variables['PATH']}"
        variables |= {"TORCH_CUDA_ARCH_LIST": "9.0"} if cuda else {"FUSED_RNN_CUDA": "0"}
        command = [self.folder / "venv/bin/python", *arguments]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def pip(self, *arguments, cuda=False):
        self.python("-m", "pip", *arguments, cuda=cuda)

    def check(self):
        assert self.python("-m", "fused_rnn").count("on cpu: ok") == 3
        assert "held-out" in self.python(
            ROOT / "examples/language_model.py", "--steps", "5", "--hidden", "32"
        )


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # several GB with a CUDA torch


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    builder = Environment(folder, "torch==2.13.0", "build", *BUILD_TOOLS)
    builder.python("-m", "build", "--sdist", "--no-isolation", "--outdir", ".", "clone")
    return builder, next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    builder, archive = sdist
    builder.pip("wheel", "--no-deps", "--no-build-isolation", archive, cuda=True)
    return next(builder.folder.glob("fused_rnn-*.whl"))


def test_the_wheel_has_types_and_cuda_kernels_where_there_is_nvcc(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "fused_rnn/py.typed" in names
    assert any("_C_cuda" in name for name in names) == bool(shutil.which("nvcc"))


@pytest.mark.parametrize("torch", ["torch==2.11.*", "torch==2.13.0", "torch==2.14.*"])
def test_one_wheel_under_each_torch(folder, wheel, torch):
    Environment(folder, torch, wheel).check()


def test_a_checkout_finds_the_installed_kernels(folder, sdist, wheel):
    environment = Environment(folder, "torch==2.13.0", wheel)
    checkout = sdist[0].folder / "clone"
    program = f"import sys; sys.path.insert(0, '{checkout}'); import fused_rnn; print(fused_rnn.__file__)"
    assert environment.python("-c", program).startswith(str(checkout))


def test_a_git_url_with_plain_pip_and_no_cuda(folder):
    Environment(folder, "torch==2.13.0", f"git+{ROOT.as_uri()}").check()


def without_nvcc():
    """The start of a command for which, in a mount namespace of its own, this machine has no toolkit."""
    private = ["unshare", "--map-root-user", "--mount"]
    if not run(*private, "true")[0]:
        pytest.skip("needs mount namespaces")
    commands = {shutil.which("nvcc", path=folder) for folder in os.get_exec_path()} - {None}
    files = commands | {str(nvcc.path) for nvcc in find_compilers()}
    homes = {str(home.resolve()) for home in Path("/usr/local").glob("cuda*")}
    mounts = [["mount", "--bind", "/dev/null", file] for file in files]
    mounts += [["mount", "-t", "tmpfs", "none", home] for home in homes]
    return [*private, "sh", "-ec", "\n".join([*map(shlex.join, mounts), 'exec "$@"']), "sh"]


# A CUDA torch, as 2.14 is, brings a part of the toolkit into the build environment with it.
@pytest.mark.parametrize("builder", ["torch==2.13.0", "torch==2.14.*"])
def test_plain_pip_builds_the_cuda_kernels_with_no_nvcc_anywhere(folder, monkeypatch, builder):
    environment = Environment(folder, "torch==2.13.0", "numpy")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    (folder / "constraints.txt").write_text(builder)
    hidden = without_nvcc()
    stubs = Stubs(folder, monkeypatch)
    stubs.driver("13.0", "9.0")
    stubs.set(PIP_CONSTRAINT=folder / "constraints.txt", PIP_BUILD_CONSTRAINT=folder / "constraints.txt")
    pip = [folder / "venv/bin/pip", "install", "--verbose", "--no-deps", folder / "clone"]
    done = subprocess.run([*hidden, *pip], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    (folder / "pip.log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-6000:]
    assert re.search(r"the CUDA kernels use \S+/nvidia/cu13/bin/nvcc", done.stdout)
    # The runtime must be linked from where its headers were read.
    searched = [re.search(rf" -{flag}(\S+/nvidia/cu13)/", done.stdout)[1] for flag in "IL"]
    assert searched[0] == searched[1]
    built_for = environment.python("-c", "import fused_rnn._C_cuda as kernels; print(kernels.build)")
    assert built_for.strip() == "CUDA 13.0, sm_90"
    assert "nvcc" not in environment.python("-m", "pip", "list")
    environment.check()
