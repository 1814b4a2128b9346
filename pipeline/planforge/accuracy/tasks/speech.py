"""The gate for speech recognition with CTC."""

import numpy as np

from planforge.accuracy.score import Check, Score, Task
from planforge.data.sample import Row
from planforge.errors import ConfigError
from planforge.io.frames import Array
from planforge.processing import decoding
from planforge.shapes.signature import Signature


class WordErrors(Task):
    """one minus the word error rate of CTC's transcripts, without case and punctuation"""

    metric, limit, labelled_limit = "wer", 0.9, 0.98
    reads, answer = ("names", "blank"), "transcript"
    unsure_at_corners = True

    @staticmethod
    def suits(signature: Signature) -> bool:
        takes_wave = any(len(s.dims) == 2 and "float" in s.dtype for s in signature.inputs[:1])
        return takes_wave and any(len(spec.dims) == 3 for spec in signature.outputs)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._counts: list[tuple[int, ...]] = []  # the engine's errors, FP32's, and the words
        self._is_labelled = False

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        import jiwer

        names, blank = self.check.names, self.check.blank
        if expected.shape[1:] != (len(names),) or not 0 <= blank < len(names):
            problem = f"a sample of {self.output!r} is {list(expected.shape)}; `blank` is {blank}."
            fix = "list the letters of each class in the model's order, the blank among them."
            raise ConfigError(f"{self.key}.names", names[:8], problem, fix)
        texts = [decoding.transcript(side, names, blank) for side in (actual, expected)]
        self._is_labelled = row.label is not None
        texts.append(str(row.label) if self._is_labelled else texts[1])
        *heard, said = (" ".join(jiwer.RemovePunctuation()(t.lower()).split()) for t in texts)
        aligned = (jiwer.process_words(said, text) for text in heard)
        errors = (one.substitutions + one.deletions + one.insertions for one in aligned)
        self._counts.append((*errors, len(said.split())))

    def scores(self) -> list[Score]:
        counts = np.array(self._counts)
        if not (words := counts[:, 2].sum()):
            note = "no word was heard, so nothing was compared; use recordings of speech"
            return [Score(self.name, "word_accuracy", self.output, None, len(counts), note)]

        def accuracy(chosen: Array) -> tuple[float, float]:
            ours, theirs, said = counts[chosen].sum(0)
            return 1 - ours / max(said, 1), 1 - theirs / max(said, 1)

        note = f"{words} words"
        return [self.resampled(accuracy, len(counts), self._is_labelled, note, "word_accuracy")]
