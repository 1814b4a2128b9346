"""Polygraphy's FP16 build at TensorRT's defaults, as a CUDA graph and with plain enqueue."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from planforge.backends.protocol import ONNX_FILE, PLAN_FILE, Refused
from planforge.graph import files, opset
from planforge.io import folders, records
from planforge.shapes.profile import Profile

from .race import Contender, Race

_GRAPH = {"cuda_graph": "on"}


def rivals(race: Race, python: str | None) -> dict[str, Contender]:
    plan = race.scratch / "plan"
    if not plan.exists():
        build(race.workspace.export("main").graph, race.spec.profiles[0], python, plan)
    found = {"FP16, CUDA graph": race.in_worker(plan, _GRAPH)} if _captures(race, plan) else {}
    return found | {"FP16, plain enqueue": race.in_worker(plan, {})}


def _captures(race: Race, plan: Path) -> bool:
    """Not every plan can be. This goes first, as a failure unloads the worker's other engines."""
    try:
        with race.worker.load(replace(race.spec, folder=str(plan), knobs=_GRAPH)) as engine:
            engine.run(next(race.batches("selection")).feed)
    except Refused as error:
        print(f"The baseline has no CUDA graph: {error}")
        return False
    return True


def build(export: Path, profile: Profile, python: str | None, plan: Path) -> None:
    script = Path(__file__).with_name("polygraphy_build.py")
    with tempfile.TemporaryDirectory() as graph, folders.atomic(plan) as partial:
        files.save(opset.convert(files.load(export), 11, 17), Path(graph))  # for TensorRT 8.6
        shapes = json.dumps(records.plain(profile.shapes))
        arguments = (Path(graph, ONNX_FILE), partial / PLAN_FILE, shapes)
        subprocess.run([python or sys.executable, script, *arguments], check=True)
