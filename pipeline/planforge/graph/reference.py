"""The reference: the FP32 graph on ONNX Runtime's CPU provider, which has no TF32."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from planforge.backends.onnxruntime.sessions import refusals
from planforge.backends.protocol import ONNX_FILE, Refused
from planforge.errors import PlanforgeError
from planforge.graph import files
from planforge.io.frames import Arrays


class Reference:
    """Opens the model on first use: stored outputs often make that unnecessary."""

    def __init__(self, path: Path | None) -> None:
        self.exists = path is not None
        self._file = path / ONNX_FILE if path and path.is_dir() else path
        self._session: ort.InferenceSession | None = None

    def open(self) -> ort.InferenceSession:
        if self._session is None:
            options = ort.SessionOptions()
            options.log_severity_level = 4
            # Higher levels bring the same fused kernels that an engine might get wrong.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            # Spinning threads would compete with the NumPy work between runs.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            try:
                with refusals():
                    self._session = ort.InferenceSession(
                        str(self._file), options, providers=["CPUExecutionProvider"]
                    )
            except Refused as error:
                raise PlanforgeError(
                    f"the model cannot be loaded as a reference. {error}"
                ) from None
        return self._session

    def run(self, feed: Arrays, what: str, outputs: Sequence[str] | None = None) -> Arrays:
        """`what` names the input in an error."""
        if not self.exists:
            raise ReferenceFailed(
                f"there is no reference for {what}: the model has ops that ONNX Runtime lacks. "
                "Name a plugin-free model in model.twin, or save each output with the samples."
            )
        session = self.open()
        names = [output.name for output in session.get_outputs()] if outputs is None else outputs
        try:
            with refusals():
                return dict(zip(names, session.run(names, feed), strict=True))
        except Refused as error:
            raise ReferenceFailed(f"the FP32 model fails on {what}. {error}") from None


class ReferenceFailed(PlanforgeError):
    pass


@contextlib.contextmanager
def scratch_reference(model: ir.Model, origin: Path) -> Iterator[Reference]:
    """For an edited copy of the model in the folder `origin`."""
    with tempfile.TemporaryDirectory() as scratch:
        files.save_edited(model, origin, Path(scratch))
        yield Reference(Path(scratch))
