"""Uploading large ordinary arrays.

The driver copies such an array into pinned memory on one core, and that takes several times as
long as the transfer. Here a few threads share the copy, and each piece leaves as soon as it is in.
"""

import contextlib
import ctypes
import os
from concurrent.futures import Future

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.backends.cuda.helper_thread import HelperThread, result_of
from planforge.backends.cuda.pinned_memory import Block
from planforge.io.frames import Array

LEAST_BYTES = 1 << 21  # below this, waking the threads costs what they save
PIECES = 8
HELPERS = min(3, (os.cpu_count() or 1) // 4)


class Uploader:
    def __init__(self, device: cuda_api.Device) -> None:
        self._device = device
        self._blocks: dict[str, Block] = {}
        self._helpers: list[HelperThread] = []

    def copy(
        self, name: str, source: Array | DeviceArray, target: DeviceArray, stream: cuda_api.Stream
    ) -> None:
        """The stream must be waited for before `name` is copied again."""
        has_help = HELPERS and not stream.is_per_thread
        if isinstance(source, DeviceArray) or source.nbytes < LEAST_BYTES or not has_help:
            stream.copy(source, target)
        elif cuda_api.is_pinned(address := source.ctypes.data):
            stream.upload(address, target.pointer, source.nbytes)
        else:
            self._in_pieces(name, source, target.pointer, stream)

    def _in_pieces(self, name: str, source: Array, pointer: int, stream: cuda_api.Stream) -> None:
        address, size = source.ctypes.data, source.nbytes
        if name not in self._blocks or self._blocks[name].size < size:
            self._blocks[name] = Block(cuda_api.block_size(size))
        self._helpers = self._helpers or [HelperThread() for _ in range(HELPERS)]
        pinned, step = self._blocks[name].address, -(-size // (PIECES * 4096)) * 4096
        starts = iter(list(range(0, size, step)))  # each goes to the first thread that asks

        def send() -> None:
            self._device.activate()
            for start in starts:
                count = min(step, size - start)
                ctypes.memmove(pinned + start, address + start, count)
                stream.upload(pinned + start, pointer + start, count)

        with contextlib.ExitStack() as shares:  # after an error too, none may outlive `source`
            for helper in self._helpers:
                shares.callback(_end, helper.submit(send))
            send()


def _end(share: Future[None]) -> None:
    if not share.cancel():
        result_of(share)
