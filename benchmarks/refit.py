"""A search, a refit with changed weights and a replay: the time of each one's tune stage.

Run it in a scratch project of an ONNX file, with backend.options.refittable=on.
"""

import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import numpy_helper

from planforge.data.batches import batching
from planforge.graph.reference import Reference
from planforge.project.composing import Project
from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify
from planforge.workers.client import Worker
from planforge_stages.__main__ import STAGES


def retrain(old: str, new: str) -> None:
    """Stands in for retraining, by moving every weight about 5%."""
    model, rng = onnx.load(old), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size > 8:
            moved = weights * (1 + rng.standard_normal(weights.shape, np.float32) / 20)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, new)


def build(copy: str, changes: dict[str, object]) -> None:
    """Without DVC, which would hide one stage's time among the others'."""
    params, seconds = yaml.safe_load(Path("params.yaml").read_text()), {}
    params["set"] |= changes
    Path("params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))
    for stage in STAGES:
        start = time.monotonic()
        subprocess.run(["planforge-stage", stage, *["main"] * (stage != "compose")], check=True)
        seconds[stage] = time.monotonic() - start
    manifest = verify(shutil.copytree("releases/main", Path(copy)))
    print(f"{copy}: tune took {seconds['tune']:.1f} s; {manifest.provenance.get('rebuild')}")


def error(release: Path, python: str | None) -> float:
    """The relative L2 error on a batch of the acceptance set, against the current reference."""
    manifest, held_out = verify(release), Workspace().sample_set("main", "acceptance")
    batch = next(batching.batches(held_out.samples, manifest.profiles, held_out.facts().layout))
    spec, name = engine_spec(manifest, release, 0), manifest.outputs[0].name
    with Worker(manifest.backend.name, python) as worker, worker.load(spec) as engine:
        actual = engine.run(batch.feed)[name]
    expected = Reference(Workspace().export("main").runnable).run(batch.feed, "a batch")[name]
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    settings = Project(Workspace()).settings("main")
    retrain(str(settings.model.path), "retrained.onnx")
    build("first", {})
    build("refit", {"model.path": "retrained.onnx", "tune.search": "refit", "tune.from": "first"})
    for name in ("first", "refit"):
        print(f"{name}: {error(Path(name), settings.backend.python):.2%} off the new reference")
    build("replay", {"model.path": settings.model.path, "tune.search": "replay"})


if __name__ == "__main__":
    main()
