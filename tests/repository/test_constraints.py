"""A package that is not pinned can break the tests on the day that it is released."""

from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def names(lines):
    needed = (Requirement(line) for line in lines if not line.startswith("#"))
    linux = {"sys_platform": "linux", "platform_machine": "x86_64"}
    return {canonicalize_name(r.name) for r in needed if not r.marker or r.marker.evaluate(linux)}


def test_every_declared_dependency_of_the_tests_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    installed = names([*project["dependencies"], *extras["dev"], *extras["dev-all"]])
    assert installed - names((ROOT / "constraints.txt").read_text().splitlines()) == set()
