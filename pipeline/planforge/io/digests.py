"""Content hashes of files, folders and values."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from planforge.io import records


def of_file(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=algorithm != "md5")
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def of_each_file(folder: Path, hash_of: Callable[[Path], str] = of_file) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hash_of(path) for path in files}


def of_folder(folder: Path) -> str:
    return of_value(of_each_file(folder))


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(records.plain(value), sort_keys=True).encode()).hexdigest()
