"""Comparing an engine with the reference. Whatever cannot be measured fails."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from planforge.accuracy.score import Pair, Score, Scorer
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.accuracy.worst_sample import WorstSample
from planforge.data.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import ConfigError, choices
from planforge.frames import Array, Arrays
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import Signature, TensorSpec, format_shape

_DEFAULT_RELATIVE_LIMIT = 0.01


class _Unsound(Exception):
    def __init__(self, output: str, problem: str) -> None:
        self.score = Score("sound", "sound", output, None, 0, problem)


class Gate:
    def __init__(self, settings: GateSettings, signature: Signature, layout: Layout) -> None:
        self._layout = layout
        self._checks = list(_expand(settings, signature))

    @property
    def measured(self) -> object:
        """What decides the scores. A change of limits alone needs no new measurement."""
        return [(name, replace(check, limit=None)) for name, check in self._checks]

    def measure(self, batches: Iterable[Sample], run: Callable[[Arrays], Arrays]) -> list[Score]:
        scorers: list[Scorer] = [WorstSample(name, check) for name, check in self._checks]
        empty = True
        try:
            for batch in batches:
                for pair in self._pairs(batch, run(batch.feed)):
                    empty = False
                    for scorer in scorers:
                        scorer.add(pair)
            if empty:
                raise _Unsound("", "there are no samples to compare")
        except _Unsound as error:
            return [error.score]
        return [score for scorer in scorers for score in scorer.scores()]

    def judge(self, scores: Sequence[Score], on: str) -> list[GateResult]:
        limits = {(name, check.output): check.limit for name, check in self._checks}
        results = []
        for score in scores:
            limit = limits.get((score.check, score.output))
            passed = score.value is not None and limit is not None and score.value <= limit
            results.append(
                GateResult(
                    score.check,
                    score.metric,
                    score.output,
                    on,
                    score.value,
                    limit,
                    passed,
                    score.samples,
                    score.note,
                )
            )
        return results

    def _pairs(self, batch: Sample, outputs: Arrays) -> Iterator[Pair]:
        for name, expected in batch.expected.items():
            if name not in outputs:
                raise _Unsound(name, "the engine did not return this output")
            if (outputs[name].shape, outputs[name].dtype) != (expected.shape, expected.dtype):
                found, wanted = (
                    f"{a.dtype}{format_shape(a.shape)}" for a in (outputs[name], expected)
                )
                raise _Unsound(name, f"it is {found} instead of {wanted} for {batch.origin}")
        size = next((len(array) for array in batch.feed.values() if array.ndim), 1)
        by_row = {name for name, array in batch.expected.items() if array.shape[:1] == (size,)}
        for index, row in enumerate(batch.rows):
            pair = Pair(row, {}, {})
            for name, expected in batch.expected.items():
                both = [outputs[name], expected]
                if name in by_row and size >= len(batch.rows):
                    both = [self._layout.real_part(name, a, batch.feed, index) for a in both]
                elif index:  # an output without a batch axis counts once, whole
                    continue
                pair.actual[name], pair.expected[name] = _finite(name, row.origin, *both)
            yield pair


def _finite(name: str, origin: str, actual: Array, expected: Array) -> tuple[Array, Array]:
    if actual.dtype.kind != "f" or (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return actual, expected
    if np.isnan(expected).any():
        raise _Unsound(name, f"bad reference data: the FP32 model gives NaN for {origin}")
    # A model may mask with infinity. The engine must then do exactly the same.
    infinite = np.isinf(expected)
    if not (np.isfinite(actual[~infinite]).all() and (actual == expected)[infinite].all()):
        raise _Unsound(name, f"NaN or infinity differs from the reference for {origin}")
    lowest = expected[~infinite].min(initial=0)
    return np.where(infinite, lowest, actual), np.where(infinite, lowest, expected)


def _is_float(spec: TensorSpec) -> bool:
    return np.dtype(spec.dtype).kind == "f"


def _expand(settings: GateSettings, signature: Signature) -> Iterator[tuple[str, CheckSettings]]:
    """One check for each output that it covers, and a default for each output left over."""
    names, covered = [spec.name for spec in signature.outputs], set()
    for name, check in settings.named_checks().items():
        suited = [s.name for s in signature.outputs if _is_float(s) != (check.metric == "mismatch")]
        if check.output not in (None, *names) or not (check.output or suited):
            problem = "the model has no such output." if check.output else "no output suits it."
            key = f"gate.checks.{name}.output"
            raise ConfigError(key, check.output, problem, choices(check.output, names))
        for output in [check.output] if check.output else suited:
            covered.add(output)
            yield name, replace(check, output=output)
    for spec in signature.outputs:
        if spec.name not in covered and _is_float(spec):
            yield "relative", CheckSettings("relative", _DEFAULT_RELATIVE_LIMIT, spec.name)
        elif spec.name not in covered:
            yield "mismatch", CheckSettings("mismatch", 0.0, spec.name)


def closest_miss(attempts: Iterable[Sequence[GateResult]]) -> int | None:
    """Which attempt's worst failure was mildest. None if no attempt was measured."""
    distances = [max((r.miss for r in results), default=None) for results in attempts]
    measured = [(distance, i) for i, distance in enumerate(distances) if distance is not None]
    return min(measured)[1] if measured else None
