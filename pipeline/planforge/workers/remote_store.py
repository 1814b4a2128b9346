"""Where a worker on another machine keeps the files that it was sent and the engines it built.

Files are stored by hash for all the machine's workers. Each worker links those that it uses into
folders of its own, so none can take a file away from another.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from planforge.io import digests, folders, hash_cache

_UNUSED_SECONDS = 7 * 24 * 3600


class RemoteStore:
    def __init__(self) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._files, workers = (Path(cache, "planforge-worker", n) for n in ("files", "workers"))
        for folder in (self._files, workers):
            folder.mkdir(parents=True, exist_ok=True)
        self._sweep(workers)
        held, lock = tempfile.mkstemp(".lock", dir=workers)
        fcntl.flock(held, fcntl.LOCK_EX)  # until this process ends
        self._own = Path(lock).with_suffix("")
        self._own.mkdir()

    def _sweep(self, workers: Path) -> None:
        for file in self._files.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if file.stat().st_ctime < time.time() - _UNUSED_SECONDS:  # linking renews it
                    file.unlink()
        for folder in filter(Path.is_dir, workers.iterdir()):
            lock = folder.with_suffix(".lock")
            with contextlib.suppress(BlockingIOError, FileNotFoundError), lock.open() as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
                lock.unlink()

    def place(self, name: str, files: dict[str, str]) -> tuple[str, list[str]]:
        """Makes a folder of these files. Returns its path, and the files that must be sent."""
        folder, missing = self._own / name, []
        folder.mkdir(exist_ok=True)
        for relative, digest in files.items():
            if not (folder / relative).exists():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                try:
                    folders.link_file(self._files / digest, folder / relative)
                except FileNotFoundError:
                    missing.append(relative)
        return str(folder), missing

    def receive(self, path: str, offset: int, block: bytes, digest: str | None) -> None:
        """The last block comes with the whole file's `digest`."""
        partial = self._own / "incoming"
        with partial.open("ab" if offset else "wb") as stream:
            stream.write(block)
        if digest:
            if digests.of_file(partial) != digest:
                raise OSError(f"{Path(path).name} changed on its way to the worker")
            partial.rename(path)
            self._keep(Path(path), digest)

    def collect(self, name: str) -> dict[str, str]:
        """Stores what a build has written into this folder."""
        files = hash_cache.of_each_file(self._own / name)
        for relative, digest in files.items():
            self._keep(self._own / name / relative, digest)
        return files

    def _keep(self, file: Path, digest: str) -> None:
        with contextlib.suppress(OSError):  # it is there already, or will be sent again
            os.link(file, self._files / digest)

    def read(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    def forget(self, names: list[str], files: list[str]) -> None:
        for name in names:
            shutil.rmtree(self._own / name, ignore_errors=True)
        for digest in files:
            with contextlib.suppress(FileNotFoundError):
                if (self._files / digest).stat().st_nlink == 1:
                    (self._files / digest).unlink()
