"""The wait from `planforge init` to a release, cold and at default settings, stage by stage."""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from .exports import exported

_IMAGENET = (
    "data.image.resize=256",
    "data.image.interpolation=bicubic",
    "data.image.mean=[0.485,0.456,0.406]",
    "data.image.std=[0.229,0.224,0.225]",
)
_STRETCHED = ("data.image.fit=stretch", "data.image.mean=[0.5]", "data.image.std=[0.5]")
_TOKENS = ("data.tokenizer.max_length=128", "profile.main.dims.sequence=128")
_BATCH = "profile.main.dims.batch={}".format
# Only what describes the data and the shapes is set.
WORKLOADS = {
    "dinov2": ("imagenet-1000", (*_IMAGENET, _BATCH(8))),
    "distilbert": ("sst2/dev.tsv", (*_TOKENS, _BATCH(32))),
    "resnet50": ("imagenet-1000", (*_IMAGENET, _BATCH(32))),
    "vit": ("imagenet-1000", (*_STRETCHED, _BATCH(32))),
}


def measure(name: str, backend: str, options: argparse.Namespace, work: Path) -> dict[str, object]:
    model, project = exported(name, options.models.resolve()), work / "project"
    data, settings = WORKLOADS[name]
    overrides = [f"backend={backend}", *settings]
    if options.python and backend == "tensorrt":
        overrides.append(f"backend.python={options.python}")
    path = os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"]))
    cold = os.environ | {"PATH": path, "PLANFORGE_CACHE_DIR": str(work / "cache")}
    files = ["--model", model / "model.onnx", "--data", options.data.resolve() / data]
    starts = {"init": time.monotonic()}
    subprocess.run(["planforge", "init", project, *files, *overrides], env=cold, check=True)
    starts["compose"] = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "dvc", "repro"],
        cwd=project,
        env=cold | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as dvc:
        for line in dvc.stdout:
            print(f"{time.monotonic() - starts['init']:6.1f} {line}", end="", flush=True)
            if stage := re.match(r"Running stage '(\w+)", line):
                starts.setdefault(stage[1], time.monotonic())
    if dvc.returncode:
        raise SystemExit(f"{name} on {backend} failed.")
    ends = [*list(starts.values())[1:], time.monotonic()]
    manifest = json.loads((project / "releases/main/manifest.json").read_bytes())
    return {
        "workload": name,
        "backend": manifest["backend"],
        "seconds": {s: round(end - starts[s], 1) for s, end in zip(starts, ends, strict=True)},
        "trials": len((project / "build/main/trials.jsonl").read_bytes().splitlines()),
        "route": manifest["changes"],
        "latency_ms": manifest["latency_ms"]["tuned"],
        "plain_ms": (manifest["plain"] or {}).get("latency_ms"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True, help="as for benchmarks.speed")
    parser.add_argument("--models", type=Path, required=True, help="where the exports are kept")
    parser.add_argument("--python", help="the interpreter that has TensorRT")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    options = parser.parse_args()
    for name in options.workload:
        with tempfile.TemporaryDirectory() as work:
            result = measure(name, options.backend, options, Path(work))
        known = json.loads(options.results.read_bytes()) if options.results.exists() else {}
        known[f"{options.backend} {name}"] = result
        options.results.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
        print(result)


if __name__ == "__main__":
    main()
