"""torch's private names stand in one file, and the package works without any one of them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from namesakes import assert_same, build, each_layer, example, outcome
from torch import nn

import fused_rnn

PACKAGE = Path(fused_rnn.__file__).parent
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
NAMEDTUPLE_S = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", getattr(node, "attr", ""))


def test_no_other_file_uses_one():
    ours = {name for tree in SOURCES.values() for name in names_defined_in(tree)} | NAMEDTUPLE_S
    ours -= {*dir(nn.LSTM(1, 1)), "_C"}
    found = []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "_torch.py" else ():
            if isinstance(node, ast.Attribute) and ast.unparse(node) != "_native._C":
                names = {node.attr} - ours
            elif isinstance(node, ast.Import | ast.ImportFrom) and "torch" in ast.unparse(node).split()[1]:
                names = set() if getattr(node, "level", 0) else set(re.findall(r"\w+", ast.unparse(node)))
            else:
                continue
            found += [f"{path.name}:{node.lineno} {name}" for name in names if is_private(name)]
    assert not found


def test_each_has_a_fallback():
    names = re.findall(r'_private\("([\w.]+)"', (PACKAGE / "_torch.py").read_text(encoding="utf-8"))
    assert len(names) > 10
    script = Path(__file__).with_name("without_private_names.py")
    run = subprocess.run([sys.executable, "-W", "ignore", script, *names], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@each_layer
@pytest.mark.parametrize(
    "lost", ["_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"]
)
def test_convert_without_torch_s_lists_of_weights(name, lost):
    layer, input = build(nn, name, num_layers=2), example(name)
    expected = outcome(layer, input)
    del layer.__dict__[lost]
    assert_same(outcome(fused_rnn.convert(layer), input), expected)
