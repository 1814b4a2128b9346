"""Which files and folders Python opens while a user's code runs."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from planforge import user_code
from planforge.project.fact_cache import stamp

Stamps = dict[str, list[int] | None]  # a folder's path ends in a separator

_LISTINGS = ("os.listdir", "os.scandir")
_OPENINGS = ("open", "sqlite3.connect")
# Software and the machine's state, which are no inputs.
_SYSTEM = (
    *(f"/{name}/" for name in ("dev", "etc", "proc", "run", "sys", "usr/lib", "usr/share")),
    *(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix)),
    os.path.join(Path(__file__).parents[1], ""),
)
_INSTALLED = ("site-packages", "dist-packages", ".egg-info", ".dist-info")


@contextlib.contextmanager
def recording(sources: Collection[str]) -> Iterator[Stamps]:
    """Each path with its stamp when first read. `sources` are the user's Python files."""
    stamps: Stamps = {}
    active = True

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event in _LISTINGS + _OPENINGS:
            caller = sys._getframe().f_back
            if _is_users(caller, sources) and (path := _read(event, arguments, caller)):
                stamps.setdefault(path, stamp(path))

    sys.addaudithook(hook)
    try:
        yield stamps
    finally:
        active = False  # a hook cannot be removed


def _is_users(frame: FrameType | None, sources: Collection[str]) -> bool:
    """PyTorch calls a module's `forward` itself, so the stack is looked at too."""
    if user_code.is_running():
        return True
    while frame and frame.f_code.co_filename not in sources:
        frame = frame.f_back
    return frame is not None


def _read(event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> str | None:
    name = "." if arguments[0] is None else arguments[0]
    if isinstance(name, int) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)):
        return None
    path = os.path.abspath(os.fsdecode(name))
    if event in _LISTINGS:
        if caller and "importlib" in caller.f_code.co_filename:  # it is looking for a module
            return None
        path = os.path.join(path, "")
    elif os.path.isdir(path):
        return None
    elif "__pycache__" in path:
        try:
            path = importlib.util.source_from_cache(path)
        except ValueError:
            return None
    return None if is_system(path) else path


def is_system(path: str) -> bool:
    return path.startswith(_SYSTEM) or any(part in path for part in _INSTALLED)
