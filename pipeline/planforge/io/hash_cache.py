"""Hashes of files that are never changed in place, each read once however often it is linked."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from planforge.io import digests


@dataclass(frozen=True)
class _File:
    path: Path = field(compare=False)
    stamp: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _hash(file: _File) -> str:
    return digests.of_file(file.path)


def of_file(path: Path) -> str:
    status = path.stat()
    return _hash(_File(path, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)))


def of_each_file(folder: Path) -> dict[str, str]:
    return digests.of_each_file(folder, of_file)
