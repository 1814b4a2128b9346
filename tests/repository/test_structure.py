"""Rules of the design that imports alone do not show."""

import ast
from collections import Counter
from pathlib import Path

import planforge
from planforge.backends.registry import BACKENDS

PACKAGE = Path(planforge.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))


def test_no_file_above_the_backends_names_a_runtime():
    names = (*BACKENDS, *(one.module.split(".")[2] for one in BACKENDS.values()))
    naming = [
        f"{file.relative_to(PACKAGE)}:{node.lineno}"
        for file in MODULES
        if not file.is_relative_to(PACKAGE / "backends")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and str(node.value).startswith((*names, "ort_"))
    ]
    assert naming == []


def test_no_two_modules_share_a_name_unless_it_is_their_role():
    counts = Counter(file.stem for file in MODULES)
    assert {name for name, count in counts.items() if count > 1} == {
        "__init__",
        "registry",
        "settings",
    }
