"""What to tell a user whose search found nothing."""

import json
from collections.abc import Mapping

from planforge.precision.sensitivity.ladder import Ladder

_LOOSEN = "allow a higher precision, or loosen the gate if that loss is acceptable."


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
