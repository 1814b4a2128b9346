"""Keeps other threads off the GPU while one captures a CUDA graph.

In any capture mode, a thread that waits for the whole device spoils the capture. The runtimes do
that unasked, as when they start a session.
"""

import contextlib
import threading
from collections.abc import Iterator


class CaptureLock:
    """Any number of threads may be inside `with lock`, unless one is inside `with lock.alone()`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside: list[int] = []  # a thread is listed once for each of its nested blocks
        self._wanting: set[int] = set()  # those that are alone, or wait to be
        self._alone: int | None = None

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._lock:
            while self._wanting and thread not in self._inside:
                self._changed.wait()
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside.remove(threading.get_ident())
            if self._wanting:
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self:
            try:
                with self._lock:
                    self._wanting.add(thread)
                    self._changed.wait_for(
                        lambda: self._alone is None and self._wanting.issuperset(self._inside)
                    )
                    self._alone = thread
                yield
            finally:
                with self._lock:
                    self._wanting.discard(thread)
                    if self._alone == thread:
                        self._alone = None
                    self._changed.notify_all()


GPU_WORK = CaptureLock()
