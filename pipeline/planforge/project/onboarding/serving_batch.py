"""The batch sizes to propose for samples_per_second."""

from planforge.backends.registry import BACKENDS
from planforge.config.schema import Settings
from planforge.project.backend_probe import has_gpu
from planforge.project.onboarding.size_ranges import BATCH_GUESS, Proposed
from planforge.shapes.dimensions import Slot

_GROWTH = 8  # a GPU is full at about 256 images, or 32,000 tokens


def for_serving(ranges: dict[Slot, Proposed], settings: Settings) -> dict[Slot, Proposed]:
    """One engine serves every size. Its kernels suit the largest, where throughput is highest."""
    backend = BACKENDS.get(settings.backend.name)
    is_remote = bool(settings.backend.prefix)
    on_gpu = backend.dialect.on_gpu if backend else is_remote or has_gpu()
    if not (settings.tune.objective.is_serving and on_gpu):
        return ranges
    why = "the search picks the batch size to serve from these"
    return {
        slot: Proposed(own.min, _GROWTH * own.max, _GROWTH * own.max, why)
        if own.why == BATCH_GUESS and own.max > 1
        else own
        for slot, own in ranges.items()
    }
