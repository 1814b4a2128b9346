"""NumPy's array format, read a row at a time so that memory does not grow with the file."""

import math
import zipfile
import zlib
from typing import IO

import numpy as np
from numpy.lib import format as npy

from planforge.errors import PlanforgeError
from planforge.io.frames import Array

MAX_SAMPLE_BYTES = 1 << 30


class ArrayStream:
    def __init__(self, stream: IO[bytes], origin: str) -> None:
        self._stream, self._origin = stream, origin
        try:
            first = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = header(stream)
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise PlanforgeError(f"{origin} is not a NumPy array: {error}") from None
        if self.dtype.hasobject:
            raise PlanforgeError(
                f"{origin} holds pickled Python objects, which are never loaded. Save plain "
                "arrays; for samples whose shapes differ, save one .npz file for each in a folder."
            )
        self._whole: Array | None = None
        self._position = 0

    def whole(self) -> Array:
        flat = self._take(math.prod(self.shape))
        return flat.reshape(self.shape, order="F" if self._fortran else "C")

    def next_row(self) -> Array:
        if not self._fortran:
            return self._take(math.prod(self.shape[1:])).reshape(self.shape[1:])
        if self._whole is None:  # its rows are scattered over the file
            self._whole = self.whole()
        self._position += 1
        return np.asarray(self._whole[self._position - 1])

    def _take(self, count: int) -> Array:
        size = count * self.dtype.itemsize
        if size > MAX_SAMPLE_BYTES:
            raise PlanforgeError(
                f"{self._origin} would need {size >> 20} MB at once; the limit is "
                f"{MAX_SAMPLE_BYTES >> 20} MB. Save smaller batches, in C order."
            )
        try:
            content = self._stream.read(size)
        except (zipfile.BadZipFile, zlib.error, EOFError):
            content = b""
        if len(content) < size:
            raise PlanforgeError(f"{self._origin} is cut short or damaged. Save it again.")
        return np.frombuffer(content, self.dtype).astype(self.dtype.newbyteorder("="))
