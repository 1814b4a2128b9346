"""Building and running a tiny graph, which also loads the libraries that a fingerprint names."""

import tempfile
from pathlib import Path

import numpy as np

from planforge.backends.protocol import ONNX_FILE, BuildRequest, EngineSpec, Refused
from planforge.shapes.settings import resolve_profiles
from planforge.shapes.signature import Signature, TensorSpec
from planforge.workers.client import Worker


def build_and_run(worker: Worker, device: int) -> None:
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]>
        probe (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2.0}> {
            doubled = Conv(x, w)
            y = Relu(doubled)
        }"""
    signature = Signature(*((TensorSpec(name, "float32", (1, 1, 2, 2)),) for name in "xy"))
    x = np.array([[[[1, -2], [3, -4]]]], np.float32)
    with tempfile.TemporaryDirectory() as graph, tempfile.TemporaryDirectory() as built:
        onnx.save(onnx.parser.parse_model(text), Path(graph) / ONNX_FILE)
        spec = EngineSpec(built, signature, resolve_profiles({}, signature), device=device)
        worker.build(BuildRequest(graph, spec))
        with worker.load(spec) as engine:
            if not np.array_equal(engine.run({"x": x})["y"], np.maximum(2 * x, 0)):
                raise Refused("it computed a tiny graph wrongly. Reinstall the runtime.")
