"""`planforge predict`, which also works where only the loader is installed."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from planforge.errors import PlanforgeError
from planforge.runtime.engine import load


def predict_and_print(
    folder: Path, inputs: Sequence[str], query: str | None, key: Path | None, device: int
) -> None:
    with load(folder, key=key, device=device) as engine:
        predictor = engine._predictor
        takes_texts = predictor.processing.preparation.text is not None
        if query is not None and not takes_texts:
            raise PlanforgeError(f"--query makes pairs of texts, but {folder} takes files.")

        def item(given: str) -> Any:
            if query is not None:
                return query, given
            return given.split("\t", 1) if takes_texts and "\t" in given.strip() else given

        shown, fed = itertools.tee(_given(inputs))
        for one, given in zip(predictor.each(map(item, fed), engine.run), shown, strict=True):
            # Beside an answer, the scores of every token, pixel or candidate would only be noise.
            fields = one.answer.fields
            own = {n: a for n, a in one.outputs.items() if n not in one.answer.arrays}
            outputs = {n: a.tolist() for n, a in own.items() if a.ndim < 2 or not fields}
            print(json.dumps({"input": given, **fields, **outputs}))


def _given(inputs: Sequence[str]) -> Iterator[str]:
    for given in inputs:
        if given == "-":
            lines = (line.removeprefix("\ufeff").strip() for line in sys.stdin)
            yield from filter(None, lines)  # as a file of samples is read
        else:
            yield given
