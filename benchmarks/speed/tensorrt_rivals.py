"""Polygraphy's FP16 build at TensorRT's defaults, as a CUDA graph and with plain enqueue."""

import json
import subprocess
import sys
from pathlib import Path

from planforge import folders, records
from planforge.backends.protocol import ONNX_FILE, PLAN_FILE
from planforge.graph import files, opset

from .race import Contender, Race


def rivals(race: Race, python: str | None) -> dict[str, Contender]:
    graph, plan = race.scratch / "graph", race.scratch / "plan"
    if not plan.exists():
        model = files.load(race.workspace.export("main").graph)
        with folders.atomic(graph) as partial:  # in the opset that TensorRT 8.6 parses
            files.save(opset.convert(model, 11, 17), partial)
        shapes = json.dumps(records.plain(race.spec.profiles[0].shapes))
        script = Path(__file__).with_name("polygraphy_build.py")
        with folders.atomic(plan) as partial:
            arguments = (graph / ONNX_FILE, partial / PLAN_FILE, shapes)
            subprocess.run([python or sys.executable, script, *arguments], check=True)
    return {
        "FP16, CUDA graph": race.in_worker(plan, {"cuda_graph": "on"}),
        "FP16, plain enqueue": race.in_worker(plan, {}),
    }
