"""One worker at a time on each GPU of a machine, whichever run it belongs to."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator

from planforge.backends.hardware import visible_device
from planforge.backends.registry import declared

if sys.platform != "win32":
    import fcntl


def gpu_name(backend: str, device: int) -> str | None:
    return visible_device(device) if declared(backend).dialect.on_gpu else None


class GpuLock:
    """The kernel frees the lock of a worker that dies. `waiting` hears each wait begin and end."""

    def __init__(self, backend: str, waiting: Callable[[bool], None]) -> None:
        self._backend = backend
        self._waiting = waiting
        self._held: int | None = None

    def take(self, device: int) -> bool:
        """False if there was nothing to take."""
        name = gpu_name(self._backend, device)
        if name is None or self._held is not None or sys.platform == "win32":
            return False
        self._held = _open(re.sub(r"\W", "-", name))
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._waiting(True)
            fcntl.flock(self._held, fcntl.LOCK_EX)
            self._waiting(False)
        return True

    def give_up(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    @contextlib.contextmanager
    def during(self, device: int) -> Iterator[None]:
        taken = self.take(device)
        try:
            yield
        finally:
            if taken:
                self.give_up()


def _open(name: str) -> int:
    path = os.path.join(tempfile.gettempdir(), f"planforge-gpu-{name}.lock")
    with contextlib.suppress(FileExistsError):
        created = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)  # other users share the GPU too
        return created
    return os.open(path, os.O_RDONLY)
