"""The software that a stage's result depends on."""

import hashlib
import importlib.util
from importlib import metadata
from pathlib import Path

from planforge import user_code
from planforge.io import digests


def code() -> str:
    """A hash of planforge's source, as an editable install changes without a new version."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")]):
        digest.update(file.relative_to(package).as_posix().encode())
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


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
