"""The CPU time from `init` to a release, for a model that itself takes none.

python benchmarks/trivial_model.py, which measures the `planforge` and `dvc` on the PATH.
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

_RUNS = 5
_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
    trivial (float[batch, 16] x) => (float[batch, 4] y) {
        product = MatMul(x, first)
        hidden = Relu(product)
        y = MatMul(hidden, second)
    }"""


def cpu_seconds(folder: Path) -> float:
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(_GRAPH)
    for name, shape in (("first", (16, 32)), ("second", (32, 4))):
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", x=rng.standard_normal((200, 16), np.float32))
    before = os.times()
    init = ["planforge", "init", ".", "--model", "model.onnx", "--data", "data.npz"]
    for command in (init, ["dvc", "repro"]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def main() -> None:
    times = []
    for _ in range(_RUNS):
        with tempfile.TemporaryDirectory() as folder:
            times.append(cpu_seconds(Path(folder)))
    print(f"{statistics.median(times):.1f} s of CPU time ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
