"""What an application gets from a release through `planforge.load`, as JSON.

It is run as a file, by the interpreter that has the release's runtime but perhaps not planforge.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "pipeline"))
import planforge

_SECONDS = 2.0


def rate(call: Callable[[], object], samples: int, threads: int) -> dict[str, float]:
    """Each thread makes one call after another, once the engine has seen these shapes."""

    def work(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            call()
            times.append(1000 * (time.perf_counter() - start))
        return times

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [_SECONDS / 4] * threads))
        start = time.perf_counter()
        times = [ms for own in pool.map(work, [_SECONDS] * threads) for ms in own]
        seconds = time.perf_counter() - start
    return {
        "samples_per_second": len(times) * samples / seconds,
        "median_ms": statistics.median(times),
        "p99_ms": float(np.quantile(times, 0.99)),
    }


def from_arrays(engine: planforge.Engine) -> dict[str, object]:
    serving, (spec,) = engine.manifest["serving"], engine.manifest["inputs"]
    shape = (serving["batch"], *spec["shape"][1:])
    ordinary = {spec["name"]: np.random.default_rng(0).standard_normal(shape, np.float32)}
    pinned = engine.host_arrays({spec["name"]: shape})
    pinned[spec["name"]][...] = ordinary[spec["name"]]
    return {
        name: rate(lambda feed=feed: engine.run(feed), serving["batch"], serving["streams"])
        for name, feed in (("host_arrays", pinned), ("ordinary arrays", ordinary))
    }


def from_text(engine: planforge.Engine, release: Path, file: Path, export: Path) -> dict:
    """Beside the FP32 export in ONNX Runtime, with the same steps before and after it."""
    from planforge.backends.local_tools import PlainSession, can_use_gpus
    from planforge.processing.predictor import Predictor
    from planforge.runtime.verify import verify
    from planforge.shapes.signature import Signature

    pairs = [tuple(json.loads(line).values()) for line in file.read_bytes().splitlines()]
    manifest, files = verify(release), {f.name: f.read_bytes() for f in release.glob("*.json")}
    steps = Predictor(files, Signature(manifest.inputs, manifest.outputs), manifest.profiles)
    plain = PlainSession(export, 0 if can_use_gpus() else None)
    calls = {
        "predict": lambda: engine.predict(pairs),
        "export": lambda: steps.arrays(pairs, plain.run),
    }
    ours, theirs = (call()["logits"].ravel() for call in calls.values())
    return {
        "correlation": float(np.corrcoef(ours, theirs)[0, 1]),
        **{name: rate(call, len(pairs), manifest.serving.streams) for name, call in calls.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--pairs", type=Path)
    parser.add_argument("--export", type=Path)
    options = parser.parse_args()
    with planforge.load(options.release) as engine:
        if options.pairs:
            print(json.dumps(from_text(engine, options.release, options.pairs, options.export)))
        else:
            print(json.dumps(from_arrays(engine)))


if __name__ == "__main__":
    main()
