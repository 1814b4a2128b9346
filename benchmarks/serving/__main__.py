"""Samples a second with p99 under 20 ms, from `planforge init` to the release."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from ..waiting.exports import exported

_ROOT = Path(__file__).parents[2]
_PAIRS = 1000
_COMMON = ("tune=serving", "tune.limits.p99_ms=20")
_MODELS = {
    "resnet50": (
        "data.image.resize=256",
        "data.image.interpolation=bicubic",
        "gate.checks.classification.limit=0.99",
    ),
    "reranker": ("data.tokenizer.max_length=256", "gate.checks.scores={}"),
}
# The model, where its inputs are, and release.interface. Those of one model share a project, so
# each builds only the engines that the earlier ones have not.
WORKLOADS = {
    "resnet50": ("resnet50", "device", "plain"),
    "resnet50-host": ("resnet50", "host", "plain"),
    "resnet50-host-fp16": ("resnet50", "host", "loader"),
    "reranker": ("reranker", "host", "loader"),
}


def write_pairs(sentences: Path, file: Path) -> Path:
    """A sentence as the query, and from two to eight others as the passage."""
    texts = [line.split("\t")[0] for line in sentences.read_text().splitlines()[1:]]
    rng = random.Random(0)
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(("query", "passage"))
        for _ in range(_PAIRS):
            writer.writerow((rng.choice(texts), " ".join(rng.sample(texts, rng.randint(2, 8)))))
    return file


def measure(name: str, options: argparse.Namespace, work: Path) -> dict[str, Any]:
    (model, inputs, interface), start = WORKLOADS[name], time.monotonic()
    project, export = work / model, exported(model, options.models.resolve()) / "model.onnx"
    path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    cold = os.environ | {"PATH": path, "PLANFORGE_CACHE_DIR": str(work / "cache")}
    python = options.python if options.backend == "tensorrt" else None
    data = options.data.resolve() / "imagenet-1000"
    if model == "reranker":
        data = write_pairs(options.data / "sst2/dev.tsv", work / "pairs.csv")
    if not project.exists():
        overrides = [f"backend={options.backend}", *_COMMON, *_MODELS[model], *options.set]
        overrides += [f"backend.python={python}"] * bool(python)
        files = ["--model", export, "--data", data]
        subprocess.run(["planforge", "init", project, *files, *overrides], env=cold, check=True)
    params = yaml.safe_load((project / "params.yaml").read_text())
    params["set"] |= {"tune.objective.inputs": inputs, "release.interface": interface}
    (project / "params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))
    subprocess.run(["planforge", "build"], cwd=project, env=cold, check=True)
    release = project / "releases/main"
    manifest = json.loads((release / "manifest.json").read_bytes())
    result = {
        "seconds": round(time.monotonic() - start),
        "overrides": options.set,
        "backend": manifest["backend"],
        "route": manifest["changes"],
        "serving": {k: v for k, v in manifest["serving"].items() if not k.endswith("points")},
        "plain": manifest["plain"],
        "gates": [gate for gate in manifest["gates"] if gate["on"] == "acceptance"],
    }
    if inputs == "host":
        command = [python or sys.executable, Path(__file__).with_name("through_loader.py"), release]
        command += ["--pairs", data, "--export", export] * (model == "reranker")
        own = os.environ | {"PYTHONPATH": str(_ROOT / "pipeline")}
        result["loader"] = json.loads(subprocess.check_output(command, env=own))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True, help="as for benchmarks.speed")
    parser.add_argument("--models", type=Path, required=True, help="where the exports are kept")
    parser.add_argument("--python", help="the interpreter that has TensorRT")
    parser.add_argument("--work", type=Path, help="keeps the projects, for a later run to go on")
    parser.add_argument("--set", nargs="+", default=[], help="further overrides for `init`")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve() / options.backend
        work.mkdir(parents=True, exist_ok=True)
        for name in options.workload:
            result = measure(name, options, work)
            known = json.loads(options.results.read_bytes()) if options.results.exists() else {}
            known[f"{options.backend} {name}"] = result
            options.results.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
            print(name, {key: result.get(key) for key in ("seconds", "serving", "loader")})


if __name__ == "__main__":
    main()
