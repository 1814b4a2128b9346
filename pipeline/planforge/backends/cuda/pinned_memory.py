"""NumPy arrays in pinned memory, which a GPU reads and writes without the host's help."""

import ctypes
import math
import mmap
import os
import threading
from typing import Any

import numpy as np

from planforge.backends.cuda import cuda_api
from planforge.backends.protocol import Refused
from planforge.io.frames import Array
from planforge.shapes.signature import Shape

_POOL_BYTES = 1 << 28
_MAP_FIXED = 0x10


class Block:
    def __init__(self, size: int) -> None:
        # A shared mapping. After a fork, a write would move a private one from under the GPU.
        mapping = mmap.mmap(-1, max(size, 1))
        self.size, self.address = len(mapping), np.frombuffer(mapping, np.uint8).ctypes.data
        # Without pinning, copies are slower and just as right.
        self.failure = cuda_api.pin(self, mapping, self.address, self.size)
        self._mapping = mapping


_lent: dict[int, tuple[Block, int]] = {}  # by address: the blocks under arrays, and the bytes used


class _Loan:
    """The base of an array and of all its views. The block goes back once they are gone."""

    def __init__(self, block: Block, size: int, idle: list[Block]) -> None:
        self._block, self._idle, self._lent = block, idle, _lent
        data = (block.address, False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}
        _lent[block.address] = (block, size)

    def __del__(self) -> None:
        self._lent.pop(self._block.address, None)
        self._idle.append(self._block)


def new_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    block = Block(size)
    if block.failure:
        raise Refused(f"CUDA cannot pin {size} bytes ({block.failure}). Use ordinary arrays.")
    return np.ndarray(shape, dtype, np.asarray(_Loan(block, size, [])))


class PinnedPool:
    """Pinning takes longer than a call, so blocks are used again once their arrays are dropped."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Block]] = {}
        self._total = 0

    def array(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An ordinary array, if the caller keeps so many that the pool is used up."""
        size = math.prod(shape) * dtype.itemsize
        rounded = cuda_api.block_size(size)
        idle = self._idle.setdefault(rounded, [])
        if idle:
            block = idle.pop()
        elif self._total + rounded <= max(_POOL_BYTES, 4 * rounded):
            block = Block(rounded)
            self._total += rounded
        else:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, np.asarray(_Loan(block, size, idle)))


_forking = threading.local()


def _copy_before_fork() -> None:
    lent = _lent.copy().values()
    _forking.copies = [(block, ctypes.string_at(block.address, size)) for block, size in lent]


def _unshare_in_child() -> None:
    """The child gets its own copy of each array, as it does of any other."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for block, content in vars(_forking).pop("copies"):
        remap(block.address, block.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        ctypes.memmove(block.address, content, len(content))
    _lent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_copy_before_fork,
        after_in_parent=lambda: vars(_forking).clear(),
        after_in_child=_unshare_in_child,
    )
