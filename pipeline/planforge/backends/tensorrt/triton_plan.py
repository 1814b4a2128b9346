"""Triton's settings for a plan."""

import shlex
from typing import Any

from planforge.backends.declaration import Served
from planforge.backends.protocol import MAX_CUDA_GRAPHS
from planforge.errors import PlanforgeError
from planforge.shapes.profile import Profile


def settings(served: Served) -> dict[str, Any]:
    if served.knobs.get("strip_weights") == "on":
        raise PlanforgeError(
            "this plan has no weights, and Triton would run it unfilled. "
            "Add --loader, or build with backend.options.strip_weights=off."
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
    """Triton replays a graph only at its very shape, and its batcher forms every batch size."""
    batched, specs = served.max_batch_size > 0, []
    for profile in served.profiles:
        shapes = {name: {"dim": list(r.opt[batched:])} for name, r in profile.shapes.items()}
        for size in _batch_sizes(profile, served.max_batch_size) if batched else [0]:
            if (spec := {"batch_size": size, "input": shapes}) not in specs:
                specs.append(spec)
    return {"optimization": {"cuda": {"graphs": True, "graph_spec": specs}}}


def _batch_sizes(profile: Profile, limit: int) -> list[int]:
    """The small ones gain most from a graph. A busy server runs the largest."""
    first = next(iter(profile.shapes.values()))
    sizes = range(max(first.min[0], 1), min(first.max[0], limit) + 1)
    chosen = {*sizes[:MAX_CUDA_GRAPHS], *sizes[-1:], first.opt[0]}
    return sorted(size for size in chosen if size in sizes)
