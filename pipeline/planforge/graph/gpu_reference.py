"""Sparing the CPU: an FP32 graph on this machine's GPU, for as long as the CPU agrees with it."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from planforge.backends import local_tools
from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import Refused
from planforge.io.frames import Array, Arrays
from planforge.losses import rms

_SMALLEST = 4 << 20  # bytes. A smaller model is done on the CPU before CUDA has started
_TOLERANCE = 1e-4  # relative, and a hundredth of the tightest default gate
_device: contextvars.ContextVar[int | None] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def allowed(device: int | None) -> Iterator[None]:
    """References that are opened within may use this CUDA device."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def open_on_gpu(file: Path) -> PlainSession | None:
    device, size = _device.get(), sum(f.stat().st_size for f in file.parent.glob(f"{file.name}*"))
    if device is None or size < _SMALLEST or not local_tools.can_use_gpus():
        return None
    try:
        return PlainSession(file, device)
    except Refused:
        return None


def try_run(session: PlainSession, feed: Arrays, outputs: Sequence[str] | None) -> Arrays | None:
    """None leaves the feed to the CPU, which has every kernel and the last word on errors."""
    try:
        return session.run(feed, outputs)
    except Refused:
        return None


def agree(on_gpu: Arrays, on_cpu: Arrays) -> bool:
    return all(_close(on_gpu[name], expected) for name, expected in on_cpu.items())


def _close(ours: Array, theirs: Array) -> bool:
    if not isinstance(theirs, np.ndarray) or ours.shape != theirs.shape:
        return False
    if theirs.dtype.kind != "f":
        return bool(np.array_equal(ours, theirs))
    usual = np.abs(theirs) < 1e4  # a mask's huge values would hide any error
    return bool(
        np.allclose(ours[~usual], theirs[~usual], _TOLERANCE, 0, equal_nan=True)
        and rms(ours[usual] - theirs[usual]) <= _TOLERANCE * rms(theirs[usual])
    )
