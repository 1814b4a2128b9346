"""Scores for tokens or frames, read as entities, an answer or a transcript."""

from collections.abc import Sequence

import numpy as np

from planforge.io.frames import Array

_LONGEST_ANSWER = 30  # tokens, as in SQuAD's evaluation


def softmax(logits: Array) -> Array:
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits.astype(np.float64) / 2)) / 2)


def best_span(starts: Array, ends: Array) -> tuple[int, int]:
    """The first and the last token of the likeliest answer."""
    lengths = np.subtract.outer(np.arange(len(ends)), np.arange(len(starts))).T
    totals = np.add.outer(starts.astype(np.float64), ends)
    totals[(lengths < 0) | (lengths >= _LONGEST_ANSWER)] = -np.inf
    first, last = divmod(int(totals.argmax()), len(ends))
    return first, last


def transcript(logits: Array, letters: Sequence[str], blank: int) -> str:
    """CTC's greedy reading of [frames, classes]. A class such as `<unk>` is no letter."""
    best = logits.argmax(-1)
    kept = [letters[index] for index in best[(np.diff(best, prepend=-1) != 0) & (best != blank)]]
    text = "".join(one for one in kept if one[:1] + one[-1:] not in ("<>", "[]"))
    return " ".join(text.replace("|", " ").replace("\u2581", " ").split())


def is_tagging_scheme(names: Sequence[str]) -> bool:
    """Whether these are `O` and tags such as `B-PER`."""
    tags = set(names) - {"O"}
    return "O" in names and bool(tags) and all(t[:2] in ("B-", "I-", "E-", "S-") for t in tags)
