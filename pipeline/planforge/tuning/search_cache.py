"""The searches' folders in the cache: one run at a time in each, and none growing forever."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from planforge.io import folders

JOURNAL = "journal.jsonl"
_WITH_ENGINES = 8  # older searches keep only their journals and logs


def _lock(folder: Path) -> FileLock:
    """Beside the folder, so that it outlasts it."""
    return FileLock(folder.with_suffix(".lock"))


def _searches(cache: Path) -> list[Path]:
    return [path for path in cache.glob("searches/[!.]*") if path.is_dir()]


@contextlib.contextmanager
def search_folder(cache: Path, key: str, note: Callable[[str], None]) -> Iterator[Path]:
    folder = cache / "searches" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note("waiting for another run of the same search, whose trials will be reused")
        lock.acquire()
    try:
        folder.mkdir(exist_ok=True)
        folder.touch()
        # What a killed run was writing.
        for leftover in (*folder.glob("*/.*"), *folder.glob("tmp*")):
            shutil.rmtree(leftover, ignore_errors=True)
        _retire_old(cache)
        yield folder
    finally:
        lock.release()


def _retire_old(cache: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # the cache is being cleared
        built = [folder for folder in _searches(cache) if (folder / "engines").exists()]
        for folder in sorted(built, key=lambda f: f.stat().st_mtime)[:-_WITH_ENGINES]:
            with contextlib.suppress(Timeout), _lock(folder).acquire(blocking=False):
                for name in ("graphs", "engines"):
                    folders.remove(folder / name)


def clear(cache: Path) -> tuple[int, int]:
    """Returns the bytes freed, and how many searches were spared because they are running.

    Only what planforge writes is deleted: the cache may be a folder that holds other things.
    """
    before, running = _size(cache), 0
    for folder in _searches(cache):
        try:
            with _lock(folder).acquire(blocking=False):
                folders.remove(folder)
        except Timeout:
            running += 1
    if not running:
        folders.remove(cache / "timing")
    for name in ("backends.json", "files.json"):
        (cache / name).unlink(missing_ok=True)
    return max(before - _size(cache), 0), running


def _size(cache: Path) -> int:
    sizes = {}
    for file in (*cache.glob("searches/**/*"), *cache.glob("timing/**/*")):
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            sizes[status.st_ino] = status.st_size  # an engine may be a link to its graph
    return sum(sizes.values())
