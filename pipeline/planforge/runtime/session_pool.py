"""Sharing an engine's sessions among threads, in the order in which they ask."""

import collections
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from planforge.backends.protocol import Session
from planforge.errors import PlanforgeError

_Result = TypeVar("_Result")
_CLOSED = "this engine is closed. Load the release again."
_FORKED_IN_USE = (
    "this process was forked while another thread was using the engine. Load the release again "
    "here, or start processes with multiprocessing's `spawn`."
)


class SessionPool:
    def __init__(self, first: Session, count: int) -> None:
        try:
            self._all = [first, *(first.another() for _ in range(count - 1))]
        except BaseException:
            first.close()
            raise
        self._idle = self._all[::-1]  # the last used is the next, so a lone caller warms only one
        self._lock = threading.Lock()
        self._waiting: collections.deque[threading.Condition] = collections.deque()
        self._problem: str | None = None
        self._inherited = False
        _pools.add(self)

    def with_one(self, action: Callable[[Session], _Result]) -> _Result:
        held: list[Session] = []
        try:
            self._take(1, held)
            self.check()
            return action(held[0])
        finally:
            self._give_back(held)

    def with_all(self, action: Callable[[], _Result]) -> _Result:
        """After the calls that came earlier, and before those that come later."""
        held: list[Session] = []
        try:
            self._take(len(self._all), held)
            return action()
        finally:
            self._give_back(held)

    def check(self) -> None:
        if self._problem:
            raise PlanforgeError(self._problem)

    def close(self) -> None:
        """Only from within `with_all`."""
        was_open, self._problem = not self._problem, self._problem or _CLOSED
        if was_open and not self._inherited:
            self._all[0].close()

    def _take(self, count: int, held: list[Session]) -> None:
        """Into a list of the caller's, so that Ctrl-C loses no session on the way there."""
        with self._lock:
            if not self._waiting and len(self._idle) >= count:
                held += self._idle[-count:]
                del self._idle[-count:]
                return
            turn = threading.Condition(self._lock)
            try:
                self._waiting.append(turn)
                turn.wait_for(lambda: self._waiting[0] is turn and len(self._idle) >= count)
                held += self._idle[-count:]
                del self._idle[-count:]
            finally:
                self._waiting.remove(turn)
                if self._waiting and self._idle:
                    self._waiting[0].notify()

    def _give_back(self, held: list[Session]) -> None:
        with self._lock:
            self._idle += held
            if self._waiting:
                self._waiting[0].notify()

    def _after_fork(self) -> None:
        """The other threads are gone, and left their sessions in the middle of a call."""
        in_use = _FORKED_IN_USE if len(self._idle) < len(self._all) else None
        self._problem = self._problem or self._all[0].fork_problem or in_use
        self._lock, self._waiting = threading.Lock(), collections.deque()
        self._idle, self._inherited = self._all[::-1], True
        # Never freed, not even at exit: a runtime would wait for threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


_pools: weakref.WeakSet[SessionPool] = weakref.WeakSet()


def _after_fork() -> None:
    for pool in _pools:
        pool._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
