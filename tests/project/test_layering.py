"""A folder of the package imports only from those below it in docs/architecture.md."""

import re
from pathlib import Path

import fused_rnn

PACKAGE = Path(fused_rnn.__file__).parent
MAP = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")


def test_no_folder_imports_from_one_above_it():
    folders = re.findall(r"^\| `fused_rnn/(\w+)/`", MAP, re.MULTILINE)
    assert sorted(folders) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    for rank, folder in enumerate(folders):
        for path in (PACKAGE / folder).glob("*.py"):
            imported = re.findall(r"from \.\.(\w+)", path.read_text(encoding="utf-8"))
            assert not set(imported) & set(folders[:rank]), path
