"""Folders that appear whole or not at all."""

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `folder` once the block has succeeded."""
    partial, earlier = _beside(folder, "partial"), _beside(folder, "earlier")
    _sweep(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rename(earlier)
        partial.rename(folder)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    """A kill half way leaves no folder of that name with some of its files gone."""
    _sweep(folder)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_beside(folder, "earlier")))


def _beside(folder: Path, end: str) -> Path:
    """Named after this process, so that two never write into one."""
    return folder.with_name(f".{folder.name}.{os.getpid()}.{end}")


def _sweep(folder: Path) -> None:
    for end in ("partial", "earlier"):
        for leftover in folder.parent.glob(f".{glob.escape(folder.name)}.*.{end}"):
            owner = leftover.name.split(".")[-2]
            if owner.isdigit() and not _is_another_process(int(owner)):
                shutil.rmtree(leftover, ignore_errors=True)


def _is_another_process(pid: int) -> bool:
    if os.name != "posix" or pid == os.getpid():  # on Windows, asking would kill it
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def link_files(source: Path, destination: Path) -> None:
    """Shares the files of `source` without copying where the file system allows it."""
    destination.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        link_file(file, destination / file.name)


def link_file(source: Path, destination: Path) -> None:
    if source.name.endswith(".onnx.data"):  # ONNX refuses to read weights that have a second link
        shutil.copyfile(source, destination)
    else:
        hard_link(source, destination)


def hard_link(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
