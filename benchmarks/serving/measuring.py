"""One workload, from `planforge init` to its figures."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.speed.race import Race
from benchmarks.waiting import building
from benchmarks.waiting.exports import exported

from planforge.io import records
from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify
from planforge.workers.client import Worker

from . import baseline
from .workloads import WORKLOADS


def figures(name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Each as soon as it is known. The baseline's build is the longest step, and comes last."""
    workload, backend = WORKLOADS[name], options.backend
    folder = building.folder_of(f"serving-{name}", backend, options.work)
    if not (folder / building.WAIT_FILE).exists():
        own = replace(workload, goal=(*workload.goal, *options.set))
        wait = building.build(name, backend, options, folder, own) | {"set": options.set}
        (folder / building.WAIT_FILE).write_text(json.dumps(wait))
    workspace = Workspace(folder / "project")
    release, python = workspace.release("main"), options.python if backend == "tensorrt" else None
    manifest, wait = verify(release), json.loads((folder / building.WAIT_FILE).read_bytes())
    yield {
        **{key: wait[key] for key in ("backend", "route", "seconds", "trials", "set")},
        "tuned": records.plain(replace(manifest.serving, points=(), plain_points=())),
    }
    model = exported(workload.model, options.models.resolve()) / "model.onnx"
    (folder / "baselines").mkdir(exist_ok=True)
    with Worker(backend, python) as worker:
        spec = engine_spec(manifest, release, 0)
        race = Race(name, model, workspace, spec, worker, folder / "baselines")
        with race.stack:
            if (fp32 := race.accuracy(None)) is not None:
                yield {"top1": {"release": race.accuracy(race.release(release)), "fp32": fp32}}
        command = [python or sys.executable, Path(__file__).with_name("through_loader.py"), release]
        if workload.sequence:
            command += ["--pairs", workload.samples(options.data, folder), "--export", model]
        loader = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if not loader.returncode:
            yield {"loader": json.loads(loader.stdout.splitlines()[-1])}
        yield from baseline.races(race, manifest, python)
        loader.check_returncode()
