"""Choosing the reader for a user's data."""

from collections.abc import Iterator
from pathlib import Path

from planforge.data import arrays, synthetic
from planforge.data.sample import Row, Sample, checked
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError
from planforge.locating import Locate
from planforge.shapes.signature import Signature


def read(settings: DataSettings, locate: Locate, signature: Signature) -> Iterator[Sample]:
    for sample in _read(settings, locate, signature):
        yield checked(sample, signature)


def _read(settings: DataSettings, locate: Locate, signature: Signature) -> Iterator[Sample]:
    if settings.format == "random" or not settings.path:
        return synthetic.read(settings, signature)
    path = locate(settings.path)
    if path.is_dir():
        files = sorted(f for f in path.rglob("[!.]*") if f.suffix.lower() in arrays.SUFFIXES)
        return arrays.read_folder(files, path, signature)
    if settings.format == "text" or path.suffix.lower() == ".txt":
        return _read_lines(path, settings, locate, signature)
    if settings.format == "arrays" or path.suffix.lower() in arrays.SUFFIXES:
        return arrays.read_file(path, signature)
    raise ConfigError("data.path", settings.path, "its format is unknown.", "set data.format.")


def _read_lines(
    path: Path, settings: DataSettings, locate: Locate, signature: Signature
) -> Iterator[Sample]:
    from planforge.data.tokenizing import TextEncoder

    encoder = TextEncoder(settings.tokenizer, locate, signature)
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield encoder.encode(Row(f"{path.name}, line {number}"), line.strip())
