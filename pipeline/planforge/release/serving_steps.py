"""What could give a release for samples_per_second more of them."""

from collections.abc import Iterator

from planforge.shapes import narrowing
from planforge.tuning.trials.results import Finalist, Shortlist

_STILL_RISING = 1.03  # over the best of the smaller batches
_FAR = 4  # the ratio of `opt` to the batch that is served, or its inverse


def serving_steps(shortlist: Shortlist, winner: Finalist, compiles: bool) -> Iterator[str]:
    if (shortlist.options | winner.route).get(narrowing.KNOB) == "on":
        yield (
            "The engine takes FP16 inputs. Write yours into `engine.host_arrays`: `run` converts "
            "FP32 arrays too, but that takes longer than uploading them would."
        )
    if (serving := winner.serving) is None:
        return
    batches = [r for p in shortlist.profiles for r in list(p.shapes.values())[:1] if r.max]
    smaller = [p.samples_per_second for p in serving.points if p.batch < serving.batch]
    has_room = serving.p99_limit_ms is None or 1.5 * serving.p99_ms < serving.p99_limit_ms
    is_rising = smaller and serving.samples_per_second > _STILL_RISING * max(smaller)
    if has_room and is_rising and all(serving.batch >= one.max[0] for one in batches):
        yield (
            f"Throughput still rose at batch {serving.batch}, the largest that the profile takes. "
            "Raise its `opt` and `max`."
        )
    ratios = [max(one.opt[0], 1) / serving.batch for one in batches]
    if compiles and ratios and all(max(ratio, 1 / ratio) >= _FAR for ratio in ratios):
        yield (
            f"It serves batches of {serving.batch}, far from the `opt` that its kernels were "
            f"chosen for. Set that to {serving.batch}."
        )
