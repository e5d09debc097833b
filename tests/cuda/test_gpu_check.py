"""tools/gpu_check.sh, with a stub in place of every program that it would run on a GPU."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A job that is told to hang has `timeout` ring early. A shell cannot trap a signal that it was born ignoring.
STUB = """#!/bin/sh
echo "$*" >> "$OUT/commands"
case "$*" in *"$HANGS"*)
  trap 'echo "the failures so far"; exit 2' INT
  until grep -q sleeping /proc/$PPID/status; do sleep 0.1; done
  kill -ALRM $PPID
  for _ in $(seq 200); do sleep 0.1; done
esac
"""


def check(folder, *parts, hangs="no command has this"):
    for name in ("python", "compute-sanitizer"):
        (folder / name).write_text(STUB)
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "OUT": str(folder), "HANGS": hangs}
    return subprocess.run(
        [ROOT / "tools/gpu_check.sh", *parts], env=environment, capture_output=True, text=True
    )


def test_every_part_names_files_that_exist(tmp_path):
    assert check(tmp_path).returncode == 0
    commands = (tmp_path / "commands").read_text()
    files = set(re.findall(r"[\w/]+\.py\b", commands))
    assert len(files) > 8
    assert [name for name in files if not (ROOT / name).exists()] == []
    assert "-m bench.cuda_sweep" in commands


def test_a_job_at_its_limit_is_interrupted_and_fails_the_check(tmp_path):
    done = check(tmp_path, "tests", hangs="test_cuda_gpu.py")
    assert done.returncode == 1
    assert re.findall(r"^(\w+) +FAILED.* s  (.*)", done.stdout, re.MULTILINE) == [
        ("gpu", "the failures so far")
    ]
