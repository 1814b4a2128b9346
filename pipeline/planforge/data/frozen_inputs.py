"""Samples that set an input which the export has frozen at its default value."""

from collections.abc import Collection, Iterable, Iterator

from planforge.data.sample import Sample
from planforge.errors import PlanforgeError


def set_by(sample: Sample, frozen: Collection[str]) -> list[str]:
    found = {name.lower() for name in sample.array_names if name not in sample.feed}
    return [name for name in frozen if name.lower() in found]


def refuse(samples: Iterable[Sample], frozen: Collection[str]) -> Iterator[Sample]:
    for sample in samples:
        if names := set_by(sample, frozen):
            raise PlanforgeError(
                f"{sample.origin} sets input {names[0]!r}, which is frozen at the model's default "
                "value.\nFix: add it to model.overridden_inputs, so that the engine takes it, or "
                "remove it from the samples."
            )
        yield sample
