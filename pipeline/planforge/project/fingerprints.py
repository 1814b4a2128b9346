"""The software that a stage's result depends on."""

import functools
import hashlib
import importlib.util
from importlib import metadata
from pathlib import Path

from planforge import user_code
from planforge.io import digests

# The parts that cannot change a stage's result. What `config` and `project` do shows in its slice.
_FRONT = ("cli", "config", "project", "release")
_SEARCH = (*_FRONT, "validation", "tuning", "accuracy", "search", "variants")
UNUSED = {
    "export": _SEARCH,
    "prepare": (*_SEARCH, "sources", "precision", "rewrites"),
    "calibrate": (*_SEARCH, "sources"),
    "tune": (*_FRONT, "validation", "sources"),
    "validate": (*_FRONT, "sources"),
}


def code(stage: str | None = None) -> str:
    """A hash of the source that a stage runs, as an editable install changes without a version."""
    unused = UNUSED.get(stage or "", ())
    own = {
        name: one
        for name, one in _sources("planforge").items()
        if name.partition("/")[0] not in unused
    }
    return digests.of_value([own, _sources("planforge_stages").get(f"{stage}.py")])


@functools.cache
def _sources(package: str) -> dict[str, str]:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    folder = Path(spec.origin).parent
    return {
        file.relative_to(folder).as_posix(): hashlib.sha256(
            file.read_bytes().replace(b"\r\n", b"\n")
        ).hexdigest()
        for file in folder.rglob("*")
        if file.suffix in (".py", ".jinja", ".css", ".js")
    }


def libraries(*names: str) -> dict[str, str | None]:
    return {name: version for name in names if (version := _version(name))}


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def installed_module(module: str) -> str:
    """The version of an installed module's package, or a hash of its source if it is editable."""
    package = module.partition(".")[0]
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.origin:
        return "not installed"
    root = Path(spec.origin).parents[bool(spec.submodule_search_locations)]
    if root.name.endswith("-packages") and (version := _version(package)):
        return version
    return digests.of_value(
        [digests.of_file(file) for file in user_code.source_files(module, root)]
    )
