"""What to tell a user whose search found nothing."""

import json
from collections.abc import Iterable, Mapping

from planforge.accuracy.verdicts import UNPROVEN
from planforge.data.sample import Sample
from planforge.precision.sensitivity.ladder import Group, Ladder
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import format_shape

_LOOSEN = "allow a higher precision, or loosen the gate if that loss is acceptable."
_FP32 = (
    "this route is in FP32 already, so the cause is no lower precision. If the error is as small "
    "as rounding, the limit is tighter than two runtimes agree. Otherwise the model's outputs vary "
    "from run to run or the backend computes it wrongly: try another backend or version."
)


def fix_for(
    route: Mapping[str, str], ladders: Mapping[str, Ladder], results: Iterable[GateResult] = ()
) -> str:
    """`results` are the route's own."""
    precision, failed = route.get("precision", "fp32"), [r for r in results if not r.passed]
    if fix := _whatever_the_precision(failed):
        return f"Fix: {fix}"
    if precision == "fp32":
        return f"Fix: {_FP32}"
    if any(result.value is None for result in failed):
        return "Fix: allow a higher precision. No limit lets such an output pass."
    ladder, rung = ladders.get(precision, Ladder()), int(route.get(f"{precision}_rung", 0))
    culprits = _leaving_some_work(ladder, rung)
    if not culprits:
        return f"Fix: {_LOOSEN}"
    kept = [f"    - {json.dumps(node)}" for node in ladder.high(rung, precision)]
    worst = [
        f"    - {json.dumps(node)}  # {group.harm}" for group in culprits for node in group.nodes
    ]
    lines = "\n".join(("pin:", "  fp32:", *worst, *kept))
    return f"Fix: add these lines to conf/precision/{precision}.yaml. Or {_LOOSEN}\n{lines}"


def for_corners(results: Iterable[GateResult], corners: Mapping[str, Sample]) -> str:
    """Empty unless the route failed only at corners, which a narrower profile would not have."""
    places = list(dict.fromkeys(result.on for result in results if not result.passed))
    if not places or not corners.keys() >= set(places):
        return ""
    shapes = shapes_of(corners[places[0]])
    return (
        f"It failed only at the profiles' corners, first at {places[0]}: {shapes}. If you never "
        "send such inputs, narrow the ranges in conf/profile/."
    )


def shapes_of(corner: Sample) -> str:
    return ", ".join(f"{name} {format_shape(array.shape)}" for name, array in corner.feed.items())


def _whatever_the_precision(failed: list[GateResult]) -> str:
    for result in failed:
        if result.reference == 0 or (
            result.reference is not None and result.reference < (result.limit or result.reference)
        ):
            return (
                f"FP32 itself scores only {result.reference:.4g}. Check the labels and the "
                "preprocessing, and that the check's `floor` is one that the model reaches."
            )
        if result.value is None and result.metric == "detection":
            return "use samples with objects in them, or correct the check's `detection` settings."
        if result.value is None and result.metric == "rank":
            return "give the samples that are ranked together the same `group`."
        if result.value is None and result.metric == "custom":
            return "make the function return a finite number."
        if result.check == "overlap":
            return "try another backend or version, or a latency objective, which has one stream."
        if result.check == "row_leak":
            return "try another backend or version, or a profile with a batch of 1."
    if failed and all(result.note == UNPROVEN for result in failed):
        return "add distinct samples, or set gate.strict to false."
    return ""


def _leaving_some_work(ladder: Ladder, rung: int) -> list[Group]:
    """The culprits, unless pinning them leaves nothing in the precision, which is refused."""
    culprits = ladder.culprits(rung)
    others = [group for group in ladder.groups[ladder.rungs[rung] :] if group not in culprits]
    return culprits if any(group.work for group in others) else []
