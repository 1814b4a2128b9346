"""Whether a search tries FP16 inputs: the release must allow it, and uploads must take time."""

from planforge.routes.knob import FIRST_GUESS
from planforge.shapes import narrowing
from planforge.shapes.signature import Signature
from planforge.tuning.target import Target
from planforge.tuning.trials.workloads import Workload

_LEAST_BYTES = 1 << 20  # in a call. Less is uploaded in about the time of a launch


def offer_narrowing(
    target: Target, signature: Signature, work: Workload
) -> tuple[Target, tuple[str, ...]]:
    """The target to search, and notes for the summary."""
    names = narrowing.narrowed(signature)
    size = max(sum(feed[name].nbytes for name in names) for feed in work.feeds)
    if not work.from_host or size < _LEAST_BYTES or not target.host.info.dialect.on_gpu:
        return target, ()
    if target.interface == "loader":
        return target.with_knob(narrowing.KNOB, FIRST_GUESS), ()
    note = (
        f"A call uploads {size / 2**20:.0f} MB of FP32. To send less, set model.input_types, or "
        "let the search choose with release.interface=loader"
    )
    return target, (note,)
