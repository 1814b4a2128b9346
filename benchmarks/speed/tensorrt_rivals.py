"""Polygraphy's builds at TensorRT's defaults, of FP16 and of ModelOpt's INT8."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from planforge.backends.protocol import PLAN_FILE, Refused
from planforge.io import folders, records

from . import modelopt_graphs
from .race import Race, Rivals

_GRAPH = {"cuda_graph": "on"}


def rivals(race: Race, python: str | None, builds: int) -> Rivals:
    """The builds take turns, before any engine is loaded, and no two share a timing cache."""
    plans = [built(race, race.model, f"fp16-{n}", python) for n in range(builds)]
    modelopt = _modelopt(race, python) if race.workload in modelopt_graphs.RACED else None
    knobs = _GRAPH if captures(race, plans[0]) else {}
    name = "FP16, CUDA graph" if knobs else "FP16, which no CUDA graph can hold"
    found = {name: [race.in_worker(plan, knobs) for plan in plans]}
    if modelopt:
        found["ModelOpt's INT8"] = [race.in_worker(modelopt, knobs)]
    return found


def built(race: Race, model: Path, name: str, python: str | None, *flags: str) -> Path:
    plan, script = race.scratch / name, Path(__file__).with_name("polygraphy_build.py")
    if not plan.exists():
        with folders.atomic(plan) as unfinished:
            shapes = json.dumps(records.plain(race.spec.profiles[0].shapes))
            arguments = (model, unfinished / PLAN_FILE, shapes, *flags)
            subprocess.run([python or sys.executable, script, *arguments], check=True)
    return plan


def _modelopt(race: Race, python: str | None) -> Path | None:
    graph = race.model.with_name(modelopt_graphs.FILE)
    if not graph.exists():
        print(f"ModelOpt is left out, as {graph} is missing. {modelopt_graphs.__name__} writes it.")
        return None
    try:
        return built(race, graph, "modelopt", python, "int8")
    except subprocess.CalledProcessError:
        print("ModelOpt is left out, as this TensorRT does not build its graph.")
        return None


def captures(race: Race, plan: Path) -> bool:
    """Not every plan can be. This goes first, as a failure unloads the worker's other engines."""
    try:
        with race.worker.load(replace(race.spec, folder=str(plan), knobs=_GRAPH)) as engine:
            engine.run(next(race.batches("selection")).feed)
    except Refused as error:
        print(f"The baseline has no CUDA graph: {error}")
        return False
    return True
