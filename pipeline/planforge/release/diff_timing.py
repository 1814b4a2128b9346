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
from planforge.release.diff import Retiming
from planforge.runtime.engine import engine_spec
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import check_compatible
from planforge.search.comparison import interleave, speedup
from planforge.workers.client import Worker

_SECONDS = 0.05


@dataclass(frozen=True)
class Side:
    path: Path
    manifest: Manifest | None  # None for a bare plan
    python: str | None


def retime(sides: Sequence[Side], device: int) -> Retiming:
    """On synthetic input, at the first profile's `opt` of the first side that is a release."""
    known = next((side.manifest for side in sides if side.manifest), None)
    if known is None:
        raise PlanforgeError(
            "both sides are bare plans. One must be a release, to give the shapes."
        )
    ranges = (known.profiles[0].shapes, known.profiles[0].values)
    shapes, values = ({name: allowed.opt for name, allowed in part.items()} for part in ranges)
    feed = feed_at(known.inputs, shapes, values, seed=0)
    with contextlib.ExitStack() as stack:
        engines = []
        for side in sides:
            manifest, spec = side.manifest or known, _spec(side, known, device, stack)
            worker = stack.enter_context(Worker(manifest.backend.name, side.python))
            if side.manifest:
                check_compatible(manifest, worker.describe(device).platform)
            engines.append(stack.enter_context(worker.load(spec)))
            engines[-1].stage([feed])

        def latency(index: int, _: int) -> float:
            timings = engines[index].measure([0], _SECONDS / 2, _SECONDS, passes=1)
            return statistics.median(ms for _, ms in timings)

        before, after = interleave(range(len(sides)), latency).values()
    return Retiming(statistics.median(before), statistics.median(after), speedup(after, before))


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
