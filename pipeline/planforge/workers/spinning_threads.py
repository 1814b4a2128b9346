"""Keeping one engine's threads out of the next one's timing.

A CPU runtime's threads spin for some 50 ms after a call, which halves another engine's speed.
"""

import contextlib
import time
from collections.abc import Iterator

_GLANCE_SECONDS = 0.02  # the CPU time of a running thread is updated only every 10 ms on some hosts
_MOST_GLANCES = 25


def _others_seconds() -> float:
    return time.process_time() - time.thread_time()


@contextlib.contextmanager
def waited_out() -> Iterator[None]:
    """Ends once the threads that the block set to work have gone to sleep."""
    earlier = _others_seconds()
    yield
    for _ in range(_MOST_GLANCES):
        if (now := _others_seconds()) - earlier < _GLANCE_SECONDS / 10:
            return
        earlier = now
        time.sleep(_GLANCE_SECONDS)
