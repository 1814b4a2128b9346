"""Running a graph that exists only in memory."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import ONNX_FILE
from planforge.graph import files
from planforge.io.frames import Arrays


@contextlib.contextmanager
def opened(model: ir.Model) -> Iterator[Callable[[Arrays], Arrays]]:
    with tempfile.TemporaryDirectory() as scratch:
        files.save(model, Path(scratch))
        yield PlainSession(Path(scratch) / ONNX_FILE).run
