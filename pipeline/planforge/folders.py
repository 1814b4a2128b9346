"""Folders that appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `folder` once the block has succeeded."""
    partial, earlier = (folder.with_name(f".{folder.name}.{end}") for end in ("partial", "earlier"))
    for leftover in (partial, earlier):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rename(earlier)
        partial.rename(folder)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def link_files(source: Path, destination: Path) -> None:
    """Shares the files of `source` without copying where the file system allows it."""
    destination.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        link_file(file, destination / file.name)


def link_file(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
