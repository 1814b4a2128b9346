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

ROWS, WIDTH = 600_000, 1024


def write_model(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with (folder / "table.bin").open("wb") as stream:
        for _ in range(100):
            rng.standard_normal((ROWS // 100, WIDTH), np.float32).tofile(stream)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> g (int64[N,8] ids) => (float[N,8,64] y) {
            rows = Gather(table, ids)
            y = MatMul(rows, w)
        }"""
    )
    table = model.graph.initializer.add(name="table", dims=(ROWS, WIDTH), data_type=1)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    weights = rng.standard_normal((WIDTH, 64), np.float32) / 32
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "ids.npz", ids=rng.integers(0, ROWS, (200, 8)))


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
    init = ["planforge", "init", ".", "--model", "model.onnx", "--data", "ids.npz"]
    subprocess.run([*init, "backend=ort_cpu", "tune.budget.trials=4"], check=True)
    for stage in STAGES:
        peak = peak_bytes(["planforge-stage", stage, *["main"] * (stage != "compose")])
        print(f"{stage}: {peak / 1e9:.2f} GB, {peak / (ROWS * WIDTH * 4):.2f} times the model")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
