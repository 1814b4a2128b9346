"""A model above 2 GB through every stage, with each one's peak memory: large_model.py DIR"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

from planforge_stages.__main__ import STAGES

LAYERS, WIDTH = 36, 4096
BYTES = LAYERS * WIDTH * WIDTH * 4


def write_model(folder: Path) -> None:
    """Every call reads all its weights, so none can stay on disk."""
    layers = " ".join(
        f"p{i} = MatMul(x{i}, w{i}) t{i} = Tanh(p{i}) x{i + 1} = Add(x{i}, t{i})"
        for i in range(LAYERS)
    )
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[N,{WIDTH}] x0) => (float[N,{WIDTH}] x{LAYERS}) {{ {layers} }}"""
    )
    rng = np.random.default_rng(0)
    with (folder / "weights.bin").open("wb") as stream:
        for i in range(LAYERS):
            tensor = model.graph.initializer.add(name=f"w{i}", dims=(WIDTH, WIDTH), data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": stream.tell(), "length": BYTES // LAYERS}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            (rng.standard_normal((WIDTH, WIDTH), np.float32) / 640).tofile(stream)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "rows.npz", x0=rng.standard_normal((40, WIDTH), np.float32))


def peak_bytes(command: list[str]) -> int:
    """The most that the process and its workers held at once, mapped files included."""
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)
    write_model(Path())
    init = ["planforge", "init", ".", "--model", "model.onnx", "--data", "rows.npz"]
    subprocess.run([*init, "backend=ort_cpu", "tune.budget.trials=4"], check=True)
    for stage in STAGES:
        peak = peak_bytes(["planforge-stage", stage, *["main"] * (stage != "compose")])
        print(f"{stage}: {peak / 1e9:.2f} GB, {peak / BYTES:.2f} times the model")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
