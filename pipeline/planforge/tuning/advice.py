"""What to tell a user whose search found nothing."""

import json
from collections import Counter
from collections.abc import Mapping

from planforge.accuracy.verdicts import closest_miss
from planforge.precision.sensitivity.ladder import Ladder
from planforge.tuning.loop import Loop

_LOOSEN = "allow a higher precision, or loosen the gate if that loss is acceptable."


def why_nothing_passed(loop: Loop, ladders: Mapping[str, Ladder]) -> str:
    tried = {route: trial for route, trial in loop.trials.items() if loop.space.allows(route)}
    counts = ", ".join(f"{n} {s}" for s, n in Counter(t.status for t in tried.values()).items())
    closest = closest_miss(t.gates if t.status == "inaccurate" else () for t in tried.values())
    route, trial = list(tried.items())[closest or 0]
    if closest is None:
        detail = f"Route `{route!r}`: {trial.message}"
        detail += f"\nLogs are in {loop.runner.logs}." if loop.runner.logs.exists() else ""
    else:
        detail = f"The closest miss was `{route!r}`: {trial.message}.\n{fix_for(route, ladders)}"
    return f"no route passed ({counts}), so nothing is released. {detail}"


def fix_for(route: Mapping[str, str], ladders: Mapping[str, Ladder]) -> str:
    precision = route.get("precision", "fp32")
    ladder, rung = ladders.get(precision, Ladder()), int(route.get(f"{precision}_rung", 0))
    culprits = ladder.culprits(rung)
    if not culprits:
        return f"Fix: {_LOOSEN}"
    kept = [f"    - {json.dumps(node)}" for node in ladder.high(rung, precision)]
    worst = [
        f"    - {json.dumps(node)}  # its group alone puts a {group.error:.2%} error on the outputs"
        for group in culprits
        for node in group.nodes
    ]
    lines = "\n".join(("pin:", "  fp32:", *worst, *kept))
    return f"Fix: add these lines to conf/precision/{precision}.yaml. Or {_LOOSEN}\n{lines}"
