"""A thread that makes calls for others.

`ThreadPoolExecutor` refuses work once the main thread has ended, while a server's threads go on.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Job = tuple[Future[Any], Callable[[], object]]


class HelperThread:
    """The thread ends when this object is dropped."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="planforge", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, call: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._jobs.put((future, call))
        return future


def result_of(future: Future[_Result]) -> _Result:
    """Ctrl-C too waits for the call, whose buffers the caller would otherwise use again."""
    try:
        return future.result()
    finally:
        future.exception()


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        future, call = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
        del job, future, call  # they would keep their session, and so this thread, alive
