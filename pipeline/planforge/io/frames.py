"""A JSON header followed by raw arrays: the format of the worker's pipes and of sample files.

Nothing is pickled, so the two ends may run different versions of Python and NumPy.
"""

import json
import math
import os
import struct
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = dict[str, Array]

_LENGTH = struct.Struct("<Q")


def write(stream: IO[bytes], header: Any, groups: Sequence[Arrays] = ()) -> None:
    layout = [[[name, a.dtype.str, a.shape] for name, a in group.items()] for group in groups]
    text = json.dumps([header, layout]).encode()
    stream.write(_LENGTH.pack(len(text)) + text)
    for group in groups:
        for array in group.values():
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def read(stream: IO[bytes]) -> tuple[Any, list[Arrays]]:
    """Raises EOFError if the stream ends before the frame does."""
    header, layout = _head(stream)
    return header, [{name: _array(stream, *rest) for name, *rest in group} for group in layout]


def skip(stream: IO[bytes]) -> None:
    size = sum(_size(*rest) for group in _head(stream)[1] for _, *rest in group)
    stream.seek(size, os.SEEK_CUR)


def _head(stream: IO[bytes]) -> Any:
    (length,) = _LENGTH.unpack(_exactly(stream, _LENGTH.size))
    return json.loads(_exactly(stream, length))


def _size(dtype: str, shape: list[int]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _array(stream: IO[bytes], dtype: str, shape: list[int]) -> Array:
    return np.frombuffer(_exactly(stream, _size(dtype, shape)), dtype).reshape(shape)


def _exactly(stream: IO[bytes], size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise EOFError
    return content
