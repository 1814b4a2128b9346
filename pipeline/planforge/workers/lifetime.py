"""Ending a process when the one that it works for has gone."""

import ctypes
import os
import select
import signal
import sys
import threading

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Linux only. The parent is the thread that started this process, not its whole process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_with_input() -> None:
    """Behind ssh or a container, a closed input is the only sign. It reads nothing."""

    def watch() -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        poller.poll()
        os._exit(0)

    if hasattr(select, "poll"):
        threading.Thread(target=watch, daemon=True).start()
