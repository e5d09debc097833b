"""Shell scripts that stand in for nvidia-smi, nvcc and the C++ compiler."""

import os

# Logs its command, and writes it into the file after -o.
COMPILER = """
echo "$0 $*" >> {log}
for word; do [ "$before" = -o ] && echo "$0 $*" > "$word"; before=$word; done; exit 0
"""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Stubs:
    """Sets up a made-up machine through the environment, for one test."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.log = folder / "commands.log"
        self.log.touch()
        self.sites = [folder / "site", folder / "torchs_site"]
        for name in ["CUDA_HOME", "CUDA_PATH", "FUSED_RNN_CUDA", "TORCH_CUDA_ARCH_LIST", "PYTORCH_NVCC"]:
            monkeypatch.delenv(name, raising=False)
        self.set(PATH=f"{folder}/bin:{os.environ['PATH']}")

    def hide_real_programs(self):
        compiler = script(self.folder / "bin/c++", COMPILER.format(log=self.log))
        self.set(PATH=self.folder / "bin", CC=compiler, CXX=compiler)

    def set(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, str(value))

    def driver(self, cuda, *cards, label="CUDA Version"):
        body = f"""
case "$1" in
  --query-gpu=compute_cap) printf '%s\\n' {" ".join(cards)} ;;
  "") echo '| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    {label}: {cuda}     |' ;;
  *) exit 2 ;;
esac"""
        script(self.folder / "bin/nvidia-smi", body)

    def nvcc(self, release, home=None, error=None):
        """In `home`, or else at the end of the PATH."""
        path = (home or self.folder / f"cuda-{release}") / "bin/nvcc"
        if not home:
            self.set(PATH=f"{os.environ['PATH']}:{path.parent}")
        known = [75, 80, 86, 89, 90] + [100, 120] * (float(release) >= 12.8)
        body = f"""
case "$1" in
  --version) echo 'Cuda compilation tools, release {release}, V{release}.88' ;;
  --list-gpu-arch) printf 'compute_%s\\n' {" ".join(map(str, known))} ;;
  --dryrun) echo '#$ _HERE_={path.parent}' >&2 ;;
  *) {f"echo '{error}' >&2; exit 1" if error else COMPILER.format(log=self.log)} ;;
esac"""
        return script(path, body)

    def runtime(self, version, is_torchs=True):
        """The CUDA runtime's wheel, which comes with a CUDA torch and with nvcc's wheel."""
        record = self.sites[is_torchs] / f"nvidia_cuda_runtime-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: nvidia-cuda-runtime\nVersion: {version}\n")
        home = self.sites[is_torchs] / f"nvidia/cu{version.split('.')[0]}"
        home.mkdir(parents=True, exist_ok=True)
        return home

    def wheels(self, release="13.0"):
        return self.nvcc(release, self.sites[0] / "nvidia/cu13")
