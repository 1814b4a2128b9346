"""Running a source on generated inputs, and holding its export to the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from planforge.data.formats.synthetic import random_feed
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference, ReferenceFailed
from planforge.io.frames import Arrays
from planforge.losses import relative_error
from planforge.shapes.signature import Signature, format_shape

# Sizes for the first axis, and for the other dynamic axes. Models that downsample need large ones.
_SIZES = (((1, 16), (3, 32)), ((1, 224), (3, 256)), ((2, 4), (3, 4)))
TRACED = "A size was probably traced as a constant: export again with that dimension dynamic."


@dataclass(frozen=True)
class Run:
    feed: Arrays
    outputs: Arrays

    @property
    def shapes(self) -> str:
        return ", ".join(f"{name} {format_shape(a.shape)}" for name, a in self.feed.items())


def generated_runs(
    run: Callable[[Arrays], Arrays], signature: Signature, required: Sequence[dict[str, int]]
) -> list[Run]:
    """At the `required` sizes. Without any, at as many as the model takes."""
    rng = np.random.default_rng(0)
    if required:
        feeds = [random_feed(signature, sizes, rng) for sizes in required]
        return [Run(feed, run(feed)) for feed in feeds]
    best: list[Run] = []
    for attempt in _SIZES:
        runs = []
        for first, rest in attempt:
            sizes = {d: rest for s in signature.inputs for d in s.dims if isinstance(d, str)}
            sizes |= {s.dims[0]: first for s in signature.inputs if s.dims and s.dims[0] in sizes}
            feed = random_feed(signature, sizes, rng)
            # A lone integer may be a step, and ONNX Runtime dies of dividing by a step of 0.
            lone = (name for name, a in feed.items() if a.size == 1 and a.dtype.kind == "i")
            feed |= {name: np.ones_like(feed[name]) for name in lone}
            try:
                runs.append(Run(feed, run(feed)))
            except ReferenceFailed:
                continue
        best = max(best, runs, key=len)
        if len(best) == len(attempt):
            break
    return best


def check_batch_is_dynamic(signature: Signature, runs: Sequence[Run]) -> None:
    """Refuses an output whose first axis stays as it is, against its declared shape."""
    sizes = [signature.sizes(run.feed) for run in runs]
    firsts = {spec.dims[0] for spec in signature.inputs if spec.dims}
    batch = {dim for dim in firsts if len({found.get(str(dim)) for found in sizes}) > 1}
    for spec in signature.outputs if batch else ():
        shapes = [run.outputs[spec.name].shape for run in runs]
        if not spec.dims or {(len(s), s[:1]) for s in shapes} != {(len(spec.dims), shapes[0][:1])}:
            continue
        swells = any(map(spec.admits, shapes)) and not all(map(spec.admits, shapes))
        for run, shape, found in zip(runs, shapes, sizes, strict=True):
            declared = tuple(found.get(str(dim), dim) for dim in spec.dims)
            is_stuck = spec.dims[0] in batch and declared[0] != shape[0]
            if is_stuck or (swells and not spec.admits(shape)):
                raise PlanforgeError(
                    f"with {run.shapes}, output {spec.name!r} has shape {format_shape(shape)} "
                    f"instead of {format_shape(declared)}. {TRACED}"
                )


def differences(folder: Path, runs: Sequence[Run], tolerance: float) -> list[str]:
    """One for each run that the graph in `folder` does not reproduce."""
    exported = Reference(folder)
    return list(filter(None, (_difference(exported, run, tolerance) for run in runs)))


def _difference(exported: Reference, run: Run, tolerance: float) -> str | None:
    try:
        actual = exported.run(run.feed, f"{run.shapes} after export, though its source runs")
    except PlanforgeError as error:
        return str(error)
    for name, ours in actual.items():
        theirs = run.outputs[name]
        if not (ours.size or theirs.size):  # a Loop that never ran only guesses its other sizes
            continue
        if ours.shape != theirs.shape:
            return (
                f"with {run.shapes}, output {name!r} has shape {format_shape(ours.shape)} instead "
                f"of {format_shape(theirs.shape)}."
            )
        # Generated inputs may be outside the model's domain. Real ones are checked later.
        finite = np.isfinite(theirs)
        gap = relative_error(ours[finite].astype(np.float64), theirs[finite].astype(np.float64))
        if not gap <= tolerance:
            return (
                f"with {run.shapes}, the exported output {name!r} differs from its source's by "
                f"{gap:.3g} (the limit is {tolerance})."
            )
    return None
