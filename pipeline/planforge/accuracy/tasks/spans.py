"""Gates for models that mark parts of a text: named entities, or the answer to a question."""

from collections.abc import Sequence

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.score import NO_LABELS, Check, Pair, Score, Task, takes_tokens
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.processing import decoding
from planforge.shapes.signature import Signature

_SKIPPED = -100  # the label that Transformers gives to tokens which do not count


class Entities(Task):
    """F1 over whole entities, as seqeval finds them in the tokens' tags"""

    metric, limit, labelled_limit = "entities", 0.95, 0.99
    reads, answer = ("names",), "classes"
    unsure_at_corners = True

    @staticmethod
    def suits(signature: Signature) -> bool:
        return takes_tokens(signature) and any(len(s.dims) == 3 for s in signature.outputs)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        if not decoding.is_tagging_scheme(self.check.names):
            problem = "it needs each class's tag, in the model's order."
            fix = "list them, as in [O, B-PER, I-PER]. For other tags use `classification`."
            raise ConfigError(f"{self.key}.names", self.check.names[:8], problem, fix)
        try:
            from seqeval.metrics.sequence_labeling import get_entities
        except ModuleNotFoundError:
            raise PlanforgeError(
                "seqeval is not installed. Install the `entities` extra."
            ) from None
        self._find = get_entities
        self._counts: list[list[int]] = []  # for each side: twice the hits, and all entities
        self._is_labelled = False

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        names = self.check.names
        if expected.shape[1:] != (len(names),):
            problem = f"a sample of {self.output!r} is {list(expected.shape)}."
            raise ConfigError(f"{self.key}.names", names[:8], problem, "give each class a tag.")
        tags = [actual.argmax(1), expected.argmax(1)]
        self._is_labelled = isinstance(row.label, list)  # a sentence's one label is no tag
        labels = np.array(row.label[: len(expected)]) if self._is_labelled else tags[1]
        if (
            labels.shape != tags[1].shape
            or not np.isin(labels, [_SKIPPED, *range(len(names))]).all()
        ):
            raise PlanforgeError(
                f"{row.origin} has {len(expected)} tokens, and the label {str(row.label)[:60]}. "
                f"Give each token a class's number, or {_SKIPPED} to skip it."
            )
        ours, theirs, true = (
            set(self._find([names[int(tag)] for tag in side[labels != _SKIPPED]]))
            for side in (*tags, labels)
        )
        self._counts.append(
            [n for s in (ours, theirs) for n in (2 * len(s & true), len(s) + len(true))]
        )

    def scores(self) -> list[Score]:
        counts = np.array(self._counts)

        def f1(chosen: Array) -> tuple[float, float]:
            totals = counts[chosen].sum(0)
            ours, theirs = (hits / found if found else 1.0 for hits, found in totals.reshape(2, 2))
            return ours, theirs

        note = f"{counts[:, 3].sum() // 2} entities"
        return [self.resampled(f1, len(counts), self._is_labelled, note)]


class Answers(Task):
    """SQuAD's F1 between the tokens of the engine's answer and of FP32's"""

    metric, limit, reads, answer = "answers", 0.93, ("end",), "answer"
    unsure_at_corners = True

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        names = {spec.name for spec in signature.outputs}
        return [CheckSettings(output="start_logits")] * ({"start_logits", "end_logits"} <= names)

    @staticmethod
    def suits(signature: Signature) -> bool:
        return takes_tokens(signature) and [len(s.dims) for s in signature.outputs] == [2, 2]

    @staticmethod
    def parts(settings: CheckSettings) -> Sequence[tuple[str | None, str | None]]:
        return [(settings.output, None), (settings.end, None)]

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._overlaps: list[float] = []

    def add(self, pair: Pair) -> None:
        spans = (
            decoding.best_span(side[self.output].reshape(-1), side[self.check.end].reshape(-1))
            for side in (pair.actual, pair.expected)
        )
        ours, theirs = (set(range(first, last + 1)) for first, last in spans)
        self._overlaps.append(2 * len(ours & theirs) / (len(ours) + len(theirs)))

    def scores(self) -> list[Score]:
        value, count = float(np.mean(self._overlaps)), len(self._overlaps)
        bounds = intervals.of_share(value, np.ones(count), self.risk)
        return [Score(self.name, self.metric, self.output, value, count, NO_LABELS, bounds)]
