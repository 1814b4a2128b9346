"""What the building machine itself does with graphs, whichever backend a target has."""

import contextlib
import functools
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from planforge.backends.onnxruntime.sessions import refusals
from planforge.backends.protocol import Refused
from planforge.io.frames import Arrays

_CUDA = "CUDAExecutionProvider"


class PlainSession:
    """A graph in true FP32, with as little done to it as will run. On the CPU without a `gpu`."""

    def __init__(self, file: Path, gpu: int | None = None) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        # Higher levels bring the same fused kernels that an engine might get wrong.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Spinning threads would compete with the NumPy work between runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu is not None:
            # A search for the fastest algorithm would make the results differ from run to run.
            settings = {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (_CUDA, settings))
        with refusals():
            self._session = ort.InferenceSession(str(file), options, providers, enable_fallback=0)

    def run(self, feed: Arrays, outputs: Sequence[str] | None = None) -> Arrays:
        names = [one.name for one in self._session.get_outputs()] if outputs is None else outputs
        with refusals():
            return dict(zip(names, self._session.run(names, feed), strict=True))


@functools.cache
def can_use_gpus() -> bool:
    if _CUDA not in ort.get_available_providers():
        return False
    ort.set_default_logger_severity(4)  # what fails on the GPU is quietly left to the CPU
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()
    return True


def fuse_transformer(proto: Any) -> Any:
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    # These two change the inputs' types, and assume that masks have no holes.
    options.enable_embed_layer_norm = False
    options.use_raw_attention_mask(True)
    logging.disable(logging.WARNING)
    try:
        fused = optimizer.optimize_by_fusion(proto, "bert", optimization_options=options)
        fused.topological_sort()
    except Exception as error:  # it asserts its way through graphs that it does not know
        raise Refused(f"ONNX Runtime's transformer fusions failed: {error!r}") from None
    finally:
        logging.disable(logging.NOTSET)
    return fused.model
