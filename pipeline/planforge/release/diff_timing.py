"""Two engines timed in turns, each in a worker of its own, so their runtimes may differ."""

import contextlib
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from planforge.backends.protocol import EngineSpec
from planforge.backends.registry import declared
from planforge.data.formats.synthetic import feed_at
from planforge.errors import PlanforgeError
from planforge.io import folders
from planforge.io.frames import Arrays
from planforge.release.diff import Retiming, timed_inputs
from planforge.runtime.engine import engine_spec
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import check_compatible
from planforge.search.comparison import interleave, speedup
from planforge.workers.client import Worker

_SECONDS = 0.05
_CALLS_A_STREAM = 3


@dataclass(frozen=True)
class Side:
    path: Path
    manifest: Manifest | None  # None for a bare plan
    python: str | None


def retime(sides: Sequence[Side], device: int) -> Retiming:
    """On synthetic input, at the first profile's `opt` of the first side that is a release.

    If both were tuned for serving, each runs at its own batch size and streams.
    """
    known = next((side.manifest for side in sides if side.manifest), None)
    if known is None:
        raise PlanforgeError(
            "both sides are bare plans. One must be a release, to give the shapes."
        )
    served = [side.manifest.serving for side in sides if side.manifest and side.manifest.serving]
    is_served, from_host = len(served) == len(sides), timed_inputs(known) == "host"
    with contextlib.ExitStack() as stack:
        engines = []
        for index, side in enumerate(sides):
            manifest, spec = side.manifest or known, _spec(side, known, device, stack)
            worker = stack.enter_context(Worker(manifest.backend.name, side.python))
            if side.manifest:
                check_compatible(manifest, worker.describe(device).platform)
            engines.append(stack.enter_context(worker.load(spec)))
            if is_served:
                batch = served[index].batch
                engines[-1].keep_feeds(batch, [_feed(known, batch)], from_host)
            else:
                engines[-1].stage([_feed(known)], from_host)

        def latency(index: int, _: int) -> float:
            if is_served:
                batch, streams = served[index].where
                how = _SECONDS / 2, _SECONDS, _CALLS_A_STREAM * streams
                traffic = engines[index].measure_streams(batch, streams, *how)
                return 1000 * traffic.seconds / (len(traffic.call_ms) * batch)
            timings = engines[index].measure([0], _SECONDS / 2, _SECONDS, passes=1)
            return statistics.median(ms for _, ms in timings)

        before, after = interleave(range(len(sides)), latency).values()
    old, new = statistics.median(before), statistics.median(after)
    return Retiming(old, new, speedup(after, before), is_served)


def _feed(known: Manifest, batch: int | None = None) -> Arrays:
    """With a `batch`, from the first profile that takes the one at which `known` is served."""
    first, profile = known.inputs[0], known.profiles[0]
    stacked = []
    if batch and known.serving and first.dims and isinstance(first.dims[0], str):
        stacked = [spec.name for spec in known.inputs if spec.dims[:1] == first.dims[:1]]
        own, ranges = known.serving.batch, ((p, p.shapes[first.name]) for p in known.profiles)
        profile = next((p for p, one in ranges if one.min[0] <= own <= one.max[0]), profile)
    shapes, values = (
        {n: r.opt for n, r in part.items()} for part in (profile.shapes, profile.values)
    )
    shapes |= {name: (batch, *shapes[name][1:]) for name in stacked if batch}
    return feed_at(known.inputs, shapes, values, seed=0)


def _spec(side: Side, known: Manifest, device: int, stack: contextlib.ExitStack) -> EngineSpec:
    if side.manifest:
        return engine_spec(side.manifest, side.path, device)
    backend = declared(known.backend.name)
    if not backend.dialect.compiles:
        raise PlanforgeError(f"{side.path} is a bare plan, so the other side must be TensorRT's.")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    folders.link_file(side.path.resolve(), folder / backend.engine_file)
    # It runs the way that the release does, and is taken to have that one profile.
    knobs = {"cuda_graph": known.knobs.get("cuda_graph", "off")}
    spec = engine_spec(known, folder, device)
    return replace(spec, profiles=known.profiles[:1], knobs=knobs, plugins=())
