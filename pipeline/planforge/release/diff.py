"""What changed from one release to another, and whether any of it is a regression."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from planforge.accuracy.settings import LOSSES
from planforge.accuracy.tasks.registry import TASKS
from planforge.release.wording import rate
from planforge.runtime.manifest import Estimate, GateResult, Manifest


@dataclass(frozen=True)
class Change:
    what: str
    before: str
    after: str
    regression: str = ""  # why it is one


@dataclass(frozen=True)
class Retiming:
    before_ms: float
    after_ms: float
    slowdown: Estimate
    is_served: bool = False  # the times are then those of a sample, where each side is served


def changes(before: Manifest, after: Manifest, accuracy_drop: float) -> Iterator[Change]:
    """All but the latency."""
    old, new = _facts(before), _facts(after)
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield Change(name, old.get(name, "-"), new.get(name, "-"))
    earlier, later = _gates(before), _gates(after)
    for name in {**earlier, **later}:
        first, second = earlier.get(name), later.get(name)
        shown = (f"{g.value:.4g}" if g else "-" for g in (first, second))
        yield Change(name, next(shown), next(shown), _worse(first, second, accuracy_drop))


def recorded_latency(before: Manifest, after: Manifest, limit: float) -> Change:
    old, new = before.latency_ms.tuned, after.latency_ms.tuned
    problem = _too_slow(new / old, limit)
    if _timed_on(before) != _timed_on(after):
        problem = "they were timed on other shapes or by another objective: use --retime"
    if before.serving and after.serving:
        old, new = before.serving.samples_per_second, after.serving.samples_per_second
        return Change("samples a second, as recorded", rate(old), rate(new), problem)
    return Change("latency, as recorded", f"{old:.4g} ms", f"{new:.4g} ms", problem)


def timed_inputs(manifest: Manifest) -> str:
    tune = manifest.provenance.get("config", {}).get("settings", {}).get("tune", {})
    return str(tune.get("objective", {}).get("inputs", "device"))


def _timed_on(manifest: Manifest) -> object:
    limit = manifest.serving and manifest.serving.p99_limit_ms
    return manifest.objective, manifest.profiles, timed_inputs(manifest), limit


def retimed_latency(timed: Retiming, limit: float) -> Change:
    ratio = timed.slowdown
    problem = _too_slow(ratio.value, limit) if ratio.low > 1 else ""
    if timed.is_served:
        gain = f"{1 / ratio.value:.3f}x ({1 / ratio.high:.3f} to {1 / ratio.low:.3f})"
        old, new = rate(1000 / timed.before_ms), rate(1000 / timed.after_ms)
        return Change("samples a second, side by side", old, f"{new}, {gain}", problem)
    after = f"{timed.after_ms:.4g} ms, {ratio.value:.3f}x ({ratio.low:.3f} to {ratio.high:.3f})"
    return Change("latency, side by side", f"{timed.before_ms:.4g} ms", after, problem)


def _too_slow(ratio: float, limit: float) -> str:
    return "" if ratio <= 1 + limit else f"{ratio - 1:.1%} slower; the limit is {limit:.1%}"


def _facts(manifest: Manifest) -> Mapping[str, str]:
    backend = manifest.backend
    return {
        **({"served at": manifest.serving.place} if manifest.serving else {}),
        "backend": backend.name,
        "device": backend.device,
        **{f"{name} version": version for name, version in backend.versions.items()},
        **{f"{n} hash": manifest.provenance[n]["sha256"][:12] for n in ("model", "acceptance")},
        **{f"knob {name}": value for name, value in manifest.knobs.items()},
        **{f"compute in {name}": f"{part:.1%}" for name, part in manifest.precision_share.items()},
    }


def _gates(manifest: Manifest) -> dict[str, GateResult]:
    return {f"{g.title} of {g.output}": g for g in manifest.gates if g.on == "acceptance"}


def _is_drift(result: GateResult) -> bool:
    """Its limit follows from the precision, so it is no promise about a later release."""
    return result.check.removeprefix("default ") in ("drift", "median_drift")


def _worse(before: GateResult | None, after: GateResult | None, drop: float) -> str:
    if before is None or before.value is None or before.limit is None:
        return ""
    if after is None or after.value is None:
        # The worst drift has no limit, and so no result, once a graph is quantized.
        return "" if _is_drift(before) else "it is no longer checked"
    if before.metric in LOSSES:
        exceeds = after.value > before.limit and not _is_drift(before)
        return f"it is past the earlier limit of {before.limit:.4g}" if exceeds else ""
    task = TASKS.get(before.metric.removeprefix("worst_"))
    if task and task.limit is None:  # its score is in a unit of its own, and `drop` is a share
        is_below = after.value < before.limit
        return f"it is past the earlier limit of {before.limit:.4g}" if is_below else ""
    lost = before.value - after.value
    return f"it fell by {lost:.4g}; the limit is {drop:g}" if lost > drop else ""
