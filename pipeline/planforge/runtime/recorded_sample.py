"""The one synthetic input that a release holds, with the engine's outputs for it."""

from pathlib import Path

from planforge.io import frames
from planforge.io.frames import Arrays

SAMPLE_FILE = "sample.bin"


def write(path: Path, feed: Arrays, outputs: Arrays) -> None:
    with path.open("wb") as stream:
        frames.write(stream, None, [feed, outputs])


def read(release: Path) -> tuple[Arrays, Arrays]:
    with (release / SAMPLE_FILE).open("rb") as stream:
        feed, outputs = frames.read(stream)[1]
    return feed, outputs
