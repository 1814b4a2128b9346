"""What Polygraphy's `--save-inputs` and `--save-outputs` write."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from planforge.data.formats import text_files
from planforge.data.formats.npy_stream import MAX_SAMPLE_BYTES
from planforge.errors import PlanforgeError
from planforge.io.frames import Arrays


def read_inputs(path: Path) -> Iterator[tuple[str, Arrays]]:
    for index, item in enumerate(_list_items(path)):
        origin = f"{path.name}, iteration {index}"
        text_files.check_nesting(item, origin)
        yield origin, _decoded(item, origin)


def read_outputs(path: Path) -> Iterator[Arrays]:
    """The first runner's."""
    if path.stat().st_size > MAX_SAMPLE_BYTES:
        raise PlanforgeError(f"{path} is over {MAX_SAMPLE_BYTES >> 20} MB. Save .npz files.")
    with text_files.open_text(path) as stream:
        content = text_files.parse_json(stream.read(), path.name)
    try:
        iterations = list(content["lst"][0][1])
    except (LookupError, TypeError):
        raise PlanforgeError(f"{path} was not written by Polygraphy's --save-outputs.") from None
    return (_decoded(item, f"{path.name}, iteration {i}") for i, item in enumerate(iterations))


def _decoded(item: Any, origin: str) -> Arrays:
    from polygraphy.json import from_json

    try:
        # It would hand a PyTorch tensor to `torch.load`, which unpickles.
        arrays = (
            {} if '"tensor": "' in (text := json.dumps(item)) else dict(from_json(text).items())
        )
    except Exception:  # it passes on whatever its decoders raise
        arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise PlanforgeError(
            f"{origin} does not hold NumPy arrays as Polygraphy saves them. For texts in JSON, "
            "put one object on each line of a .jsonl file."
        )
    return arrays


def _list_items(path: Path) -> Iterator[Any]:
    """The items of a JSON list, a few at a time. Polygraphy's reader would decode them unseen."""
    decoder = json.JSONDecoder()
    with text_files.open_text(path) as stream:
        text = stream.read(1 << 16).lstrip()
        if not text.startswith("["):
            raise PlanforgeError(
                f"{path} is not a list of inputs as Polygraphy saves it. JSON Lines must end in "
                ".jsonl."
            )
        text = text[1:]
        while not (text := text.lstrip(", \t\n")).startswith("]"):
            try:
                item, end = decoder.raw_decode(text)
            except RecursionError:
                raise text_files.too_deep(path.name) from None
            except ValueError as error:
                more = stream.read(max(len(text), 1 << 16))
                if not more or len(text) > MAX_SAMPLE_BYTES:
                    problem = "an iteration is over the limit of 1 GB" if more else error
                    raise PlanforgeError(f"{path} is cut short or damaged: {problem}.") from None
                text += more
            else:
                yield item
                text = text[end:]
