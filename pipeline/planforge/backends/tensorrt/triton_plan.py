"""Triton's settings for a plan."""

import shlex
from typing import Any

from planforge.backends.declaration import Served
from planforge.errors import PlanforgeError


def settings(served: Served) -> dict[str, Any]:
    if served.knobs.get("strip_weights") == "on":
        raise PlanforgeError(
            "this plan has no weights, and Triton would run it unfilled. "
            "Build with backend.options.strip_weights=off."
        )
    if served.knobs.get("version_compatible") == "on":
        served.note("Start Triton with --backend-config=tensorrt,version-compatible=true")
    else:
        served.note(f"Triton must have TensorRT {served.platform.versions['runtime']}.")
    if served.plugins:
        option = "--backend-config=tensorrt,plugins=" + ";".join(map(str, served.plugins))
        served.note(f"Start Triton with {shlex.quote(option)}")
    graphs = _cuda_graphs(served) if served.knobs.get("cuda_graph") == "on" else {}
    return {"platform": "tensorrt_plan", **graphs}


def _cuda_graphs(served: Served) -> dict[str, Any]:
    """One is captured for the shape that each profile is tuned for."""
    batched, specs = served.max_batch_size > 0, []
    for profile in served.profiles:
        first = next(iter(profile.shapes.values()))
        shapes = {name: {"dim": list(r.opt[batched:])} for name, r in profile.shapes.items()}
        spec = {"batch_size": first.opt[0] if batched else 0, "input": shapes}
        if spec not in specs and not (batched and first.opt[0] > served.max_batch_size):
            specs.append(spec)
    return {"optimization": {"cuda": {"graphs": True, "graph_spec": specs}}}
