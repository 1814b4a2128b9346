"""The reference: the FP32 graph on the CPU."""

from collections.abc import Sequence
from pathlib import Path

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import ONNX_FILE, Refused
from planforge.errors import PlanforgeError
from planforge.io.frames import Arrays


class Reference:
    """Opens the model on first use: stored outputs often make that unnecessary."""

    def __init__(self, path: Path | None) -> None:
        self.exists = path is not None
        self._file = path / ONNX_FILE if path and path.is_dir() else path
        self._session: PlainSession | None = None

    def open(self) -> PlainSession:
        assert self._file
        try:
            self._session = self._session or PlainSession(self._file)
        except Refused as error:
            raise PlanforgeError(f"the model cannot be loaded as a reference. {error}") from None
        return self._session

    def run(self, feed: Arrays, what: str, outputs: Sequence[str] | None = None) -> Arrays:
        """`what` names the input in an error."""
        if not self.exists:
            raise ReferenceFailed(
                f"there is no reference for {what}: the model has ops that ONNX Runtime lacks. "
                "Name a plugin-free model in model.twin, or save each output with the samples."
            )
        session = self.open()
        try:
            return session.run(feed, outputs)
        except Refused as error:
            raise ReferenceFailed(f"the FP32 model fails on {what}. {error}") from None


class ReferenceFailed(PlanforgeError):
    pass
