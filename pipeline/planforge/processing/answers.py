"""One item's outputs, read as its task's answer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.processing import candidates, decoding
from planforge.processing.description import Reading
from planforge.processing.encoded import Encoded, Tokens

_TOP = 5


@dataclass(frozen=True)
class Answer:
    arrays: Arrays = field(default_factory=dict)  # what `predict` adds to the model's outputs
    fields: dict[str, Any] = field(default_factory=dict)  # the same with names, for JSON


def _name(names: Sequence[str], index: Any) -> str:
    return names[index] if 0 <= index < len(names) else str(index)


def _probabilities(reading: Reading, outputs: Arrays) -> Array:
    """With the classes last."""
    values = outputs[reading.output]
    free = (a for a in range(-values.ndim, 0) if a not in reading.positions and values.shape[a] > 1)
    values = np.moveaxis(values, reading.axis or max(free, default=-1), -1)
    return values if reading.are_probabilities else decoding.softmax(values)


def _classes(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    chances, names = _probabilities(reading, outputs), reading.names
    if chances.size > chances.shape[-1]:
        return _tags(reading, chances, item.tokens() if item.tokens else None)
    chances = chances.reshape(-1)
    order = np.argsort(-chances, kind="stable")[:_TOP]
    top = [{"label": _name(names, index), "score": float(chances[index])} for index in order]
    arrays = {"label": np.array(top[0]["label"]), "score": np.array(chances.max(), np.float32)}
    return Answer(arrays, top[0] | {"top": top})


def _tags(reading: Reading, chances: Array, tokens: Tokens | None) -> Answer:
    """A class for each token, frame or pixel. A word takes that of its first token."""
    best = chances.argmax(-1)
    if tokens is None or best.ndim != 1:
        return Answer({"labels": best}, {"labels": best.tolist()})
    words = []
    real = np.flatnonzero(tokens.owners[: len(best)] >= 0)
    for (owner, _), own in itertools.groupby(real, lambda i: (tokens.owners[i], tokens.words[i])):
        places = list(own)
        start, end = int(tokens.offsets[places[0], 0]), int(tokens.offsets[places[-1], 1])
        label, score = _name(reading.names, best[places[0]]), float(chances[places[0]].max())
        words.append(_Span(label, [score], tokens.texts[owner], start, end))
    is_tagged = decoding.is_tagging_scheme(reading.names)
    spans = [span.fields() for span in (_entities(words) if is_tagged else words)]
    arrays = {"labels": best, "offsets": tokens.offsets[: len(best)]}
    fields = {"entities" if is_tagged else "words": spans, "truncated": tokens.is_cut}
    return Answer(arrays | {"truncated": np.array(tokens.is_cut)}, fields)


@dataclass
class _Span:
    label: str
    scores: list[float]
    text: str
    start: int
    end: int

    def fields(self) -> dict[str, Any]:
        place = {"text": self.text[self.start : self.end], "start": self.start, "end": self.end}
        return {"label": self.label, "score": float(np.mean(self.scores)), **place}


def _entities(words: Sequence[_Span]) -> list[_Span]:
    found: list[_Span] = []
    is_open = False
    for word in words:
        mark, _, label = word.label.partition("-")
        goes_on = is_open and (found[-1].label, found[-1].text) == (label, word.text)
        if goes_on and mark in "IE":
            found[-1].end = word.end
            found[-1].scores += word.scores
        elif label:
            found.append(_Span(label, word.scores, word.text, word.start, word.end))
        is_open = mark in "BI"
    return found


def _answer(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    tokens = item.tokens() if item.tokens else None
    if tokens is None or not (tokens.owners == 1).any():
        raise PlanforgeError("the model answers from a text. Pass a pair: the question, the text.")
    inside = np.flatnonzero(tokens.owners == 1)
    starts, ends = (outputs[name].reshape(-1) for name in (reading.output, reading.end))
    first, last = decoding.best_span(starts[inside], ends[inside])
    # The first token, which stands for "no answer", takes its share of the chance.
    chances = [decoding.softmax(side[[0, *inside]])[1:] for side in (starts, ends)]
    start, end = int(tokens.offsets[inside[first], 0]), int(tokens.offsets[inside[last], 1])
    score = float(chances[0][first] * chances[1][last])
    fields = {"answer": tokens.texts[1][start:end], "score": score, "start": start, "end": end}
    fields["truncated"] = tokens.is_cut
    return Answer({name: np.array(value) for name, value in fields.items()}, fields)


def _scores(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    values = outputs[reading.output].reshape(-1)
    if reading.activation == "sigmoid":
        values = decoding.sigmoid(values).astype(np.float32)
    if values.size == 1:
        return Answer({"score": values.reshape(())}, {"score": values.item()})
    named = {_name(reading.names, index): float(value) for index, value in enumerate(values)}
    return Answer({"scores": values}, {"scores": named})


def _objects(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    settings, placement = reading.detection, item.placement
    layout = candidates.BoxLayout(
        "the release's detection", settings, reading.axis, reading.positions
    )
    found = candidates.decode(layout, outputs, settings.threshold).suppressed(settings.nms)
    boxes = placement.to_image(found.in_pixels(placement.fitted)) if placement else found.boxes
    labels = found.classes.astype(np.int64)
    objects = [
        {"label": _name(reading.names, label), "score": float(score), "box": box.round(1).tolist()}
        for label, score, box in zip(labels, found.scores, boxes, strict=True)
    ]
    floats = {"boxes": boxes.astype(np.float32), "scores": found.scores.astype(np.float32)}
    return Answer(floats | {"labels": labels, "count": np.array(len(labels))}, {"objects": objects})


def _mask(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    mask = outputs[reading.output].argmax(reading.axis or 0)
    classes, counts = np.unique(mask, return_counts=True)
    shares = {_name(reading.names, c): n / mask.size for c, n in zip(classes, counts, strict=True)}
    return Answer({"mask": mask}, {"shares": shares, "mask": mask.tolist()})


def _transcript(reading: Reading, outputs: Arrays, item: Encoded) -> Answer:
    text = decoding.transcript(outputs[reading.output], reading.names, reading.blank)
    return Answer({"text": np.array(text)}, {"text": text})


def of_no_items(reading: Reading, dims: Sequence[int | str], takes_texts: bool) -> Arrays:
    """The arrays that answers have, without rows. `dims` are those of one item's output."""
    has_places = sum(size != 1 for size in dims) > 1
    by_token = {"offsets": ((0, 2), int), "truncated": ((), bool)} if takes_texts else {}
    score, index, text = ((), np.float32), ((), int), ((), str)
    kinds: dict[str, dict[str, Any]] = {
        "classes": {"labels": ((0,), int), **by_token}
        if has_places
        else {"label": text, "score": score},
        "answer": {"answer": text, "score": score, "start": index, "end": index}
        | {"truncated": ((), bool)},
        "scores": {"score": score} if set(dims) <= {1} else {"scores": ((0,), np.float32)},
        "objects": {"boxes": ((0, 4), np.float32), "scores": ((0,), np.float32)}
        | {"labels": ((0,), int), "count": index},
        "mask": {"mask": ((0, 0), int)},
        "transcript": {"text": text},
    }
    return {name: np.zeros((0, *row), kind) for name, (row, kind) in kinds[reading.kind].items()}


READERS: dict[str, Callable[[Reading, Arrays, Encoded], Answer]] = {
    "classes": _classes,
    "answer": _answer,
    "scores": _scores,
    "objects": _objects,
    "mask": _mask,
    "transcript": _transcript,
}
