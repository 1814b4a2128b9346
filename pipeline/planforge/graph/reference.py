"""The reference: the FP32 graph, as the CPU computes it."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import ONNX_FILE, Refused
from planforge.errors import PlanforgeError
from planforge.graph import gpu_reference
from planforge.io.frames import Arrays

_FIRST_ON_GPU = 4  # a few runs do not repay the start of CUDA


class Reference:
    """Opens the model on first use: stored outputs often make that unnecessary.

    Where a GPU is allowed, it takes over. The CPU checks its 4th, 8th, 16th run and so on, and
    takes the work back at the first difference. What is only a `guide` to a search is not checked.
    """

    def __init__(self, path: Path | None, guide: bool = False) -> None:
        self.exists = path is not None
        self._file = path / ONNX_FILE if path and path.is_dir() else path
        self._guide, self._runs = guide, 0
        self._session: PlainSession | None = None
        self._seconds_a_value: float | None = None

    @functools.cached_property
    def _gpu(self) -> PlainSession | None:
        assert self._file
        return gpu_reference.open_on_gpu(self._file)

    def open(self) -> PlainSession:
        return (self._gpu if self._guide else None) or self._cpu()

    def _cpu(self) -> PlainSession:
        assert self._file
        try:
            self._session = self._session or PlainSession(self._file)
        except Refused as error:
            raise PlanforgeError(f"the model cannot be loaded as a reference. {error}") from None
        return self._session

    def seconds_for(self, values: int) -> float | None:
        """A run's time on that many input values, at the CPU's best rate so far."""
        return self._seconds_a_value and self._seconds_a_value * values

    def run(self, feed: Arrays, what: str, outputs: Sequence[str] | None = None) -> Arrays:
        """`what` names the input in an error."""
        if not self.exists:
            raise ReferenceFailed(
                f"there is no reference for {what}: the model has ops that ONNX Runtime lacks. "
                "Name a plugin-free model in model.twin, or save each output with the samples."
            )
        self._runs += 1
        gpu = self._gpu if self._guide or self._runs >= _FIRST_ON_GPU else None
        on_gpu = gpu and gpu_reference.try_run(gpu, feed, outputs)
        if on_gpu and (self._guide or self._runs.bit_count() > 1):
            return on_gpu
        session = self._cpu()
        start = time.monotonic()
        try:
            on_cpu = session.run(feed, outputs)
        except Refused as error:
            raise ReferenceFailed(f"the FP32 model fails on {what}. {error}") from None
        rate = (time.monotonic() - start) / max(sum(array.size for array in feed.values()), 1)
        self._seconds_a_value = min(rate, self._seconds_a_value or rate)
        if gpu and not (on_gpu and gpu_reference.agree(on_gpu, on_cpu)):
            self._gpu = None
        return on_cpu


class ReferenceFailed(PlanforgeError):
    pass
