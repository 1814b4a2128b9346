"""A TensorRT release beside Polygraphy's FP16 build, both replayed as CUDA graphs.

Run it with the Python that has TensorRT 8.6 or 10, in a project that was built with
backend.options.profiling_verbosity=detailed. It takes the FP32 graph, a folder to keep the
baseline in, and the batch size.
"""

import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorrt as trt
from polygraphy.backend.trt import (
    CreateConfig,
    Profile,
    engine_bytes_from_network,
    engine_from_bytes,
    network_from_onnx_path,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "pipeline"))

from planforge import frames
from planforge.backends.protocol import EngineSpec
from planforge.backends.registry import open_backend
from planforge.runtime.verify import verify
from planforge.search.comparison import speedup
from planforge.shapes.signature import Signature

EXPORT = Path("build/_exports/main")
RELEASE = Path("releases/main")


def build_baseline(folder: Path, graph: Path, name: str, shape: tuple[int, ...]) -> None:
    profile = Profile().add(name, shape, shape, shape)
    # The library sources are unused by default from 8.6 on, and gone from 10 on.
    sources = [trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS]
    config = CreateConfig(fp16=True, tf32=True, profiles=[profile], tactic_sources=sources)
    network = network_from_onnx_path(str(graph))
    plan = engine_bytes_from_network(network, config)
    folder.mkdir(parents=True)
    (folder / "model.plan").write_bytes(bytes(plan))


def convolution_types(plan: Path) -> Counter[str]:
    engine = engine_from_bytes(plan.read_bytes())
    described = engine.create_engine_inspector().get_engine_information(
        trt.LayerInformationFormat.JSON
    )
    layers = json.loads(described, strict=False)["Layers"]
    return Counter(
        layer["Weights"]["Type"] for layer in layers if "Weights" in layer and "Kernel" in layer
    )


def median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(120):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times[20:])


def main(graph: Path, baseline: Path, batch: int) -> None:
    with (EXPORT / "samples/acceptance/samples.bin").open("rb") as stream:
        rows = [frames.read(stream)[1][0] for _ in range(batch)]
    feed = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    if not baseline.exists():
        [(name, array)] = feed.items()
        build_baseline(baseline, graph, name, array.shape)
    manifest, backend = verify(RELEASE), open_backend("tensorrt")
    signature = Signature(manifest.inputs, manifest.outputs)
    calls = {
        folder: backend.load(EngineSpec(str(folder), signature, manifest.profiles, knobs)).stage(
            feed
        )
        for folder, knobs in ((baseline, {"cuda_graph": "on"}), (RELEASE, manifest.knobs))
    }
    rounds = {folder: [] for folder in calls}
    for _ in range(20):
        for folder in random.sample(list(calls), 2):
            rounds[folder].append(median_ms(calls[folder]))
    gain = speedup(rounds[baseline], rounds[RELEASE])
    print(", ".join(f"{f}: {statistics.median(ms):.3f} ms" for f, ms in rounds.items()))
    print(f"{gain.value:.2f}x (95% interval {gain.low:.2f} to {gain.high:.2f})")
    print("convolutions by weight type:", dict(convolution_types(RELEASE / "model.plan")))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
