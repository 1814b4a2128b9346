"""The software that a stage's result depends on."""

import hashlib
from importlib import metadata
from pathlib import Path


def code() -> str:
    """A hash of planforge's source, as an editable install changes without a new version."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")]):
        digest.update(file.relative_to(package).as_posix().encode())
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def libraries(*names: str) -> dict[str, str | None]:
    return {name: _version(name) for name in names}


def _version(name: str) -> str | None:
    for distribution in (f"{name}-gpu", name) if name == "onnxruntime" else (name,):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None
