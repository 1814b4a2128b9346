"""Which files and folders Python opens while a user's code runs."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from planforge import user_code
from planforge.project.fact_cache import stamp

_LISTINGS = ("os.listdir", "os.scandir")
_OPENINGS = ("open", "sqlite3.connect")
# Software and the machine's state, which are no inputs.
_SYSTEM = (
    *(f"/{name}/" for name in ("etc", "proc", "sys", "usr/lib", "usr/share")),
    *(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix)),
    os.path.join(Path(__file__).parents[1], ""),
)
_INSTALLED = ("site-packages", "dist-packages", ".egg-info", ".dist-info")


@dataclass(frozen=True)
class Opened:
    # Each path with its stamp when it was first read. A folder's ends in a separator.
    read: dict[str, list[int] | None] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


@contextlib.contextmanager
def recording(sources: Collection[str]) -> Iterator[Opened]:
    """`sources` are the user's Python files."""
    opened = Opened()
    active = True

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event in _LISTINGS + _OPENINGS:
            caller = sys._getframe().f_back
            if _is_users(caller, sources) and (path := _path(event, arguments[0], caller)):
                if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                    opened.written.add(path)
                else:
                    opened.read.setdefault(path, stamp(path))

    sys.addaudithook(hook)
    try:
        yield opened
    finally:
        active = False  # a hook cannot be removed


def _is_users(frame: FrameType | None, sources: Collection[str]) -> bool:
    """PyTorch calls a module's `forward` itself, so the stack is looked at too."""
    if user_code.is_running():
        return True
    while frame and frame.f_code.co_filename not in sources:
        frame = frame.f_back
    return frame is not None


def _path(event: str, name: Any, caller: FrameType | None) -> str | None:
    if isinstance(name, int):  # a file that is open already
        return None
    path = os.path.abspath(os.fsdecode(name or "."))
    if event in _LISTINGS:
        if caller and "importlib" in caller.f_code.co_filename:  # it is looking for a module
            return None
        path = os.path.join(path, "")
    elif os.path.exists(path) and not os.path.isfile(path):  # such as /dev/urandom
        return None
    elif "__pycache__" in path:
        try:
            path = importlib.util.source_from_cache(path)
        except ValueError:
            return None
    return None if is_system(path) else path


def is_system(path: str) -> bool:
    return path.startswith(_SYSTEM) or any(part in path for part in _INSTALLED)
