"""Each workload's samples, from the folder of data. Those that are derived go into `scratch`."""

import json
import random
import shutil
from pathlib import Path

_PAIRS, _QUERY_WORDS, _MOST_SENTENCES = 640, 6, 7
_EVERY = 5


def images(data: Path, scratch: Path) -> Path:
    return data / "imagenet-1000"


def sentences(data: Path, scratch: Path) -> Path:
    return data / "sst2/dev.tsv"


def photos(data: Path, scratch: Path) -> Path:
    """Fewer images and no labels, for a detector."""
    folder = scratch / "photos"
    folder.mkdir()
    for image in sorted(images(data, scratch).rglob("*.jpg"))[::_EVERY]:
        shutil.copyfile(image, folder / image.name)
    return folder


def passages(data: Path, scratch: Path) -> Path:
    """Queries, each with a passage of a few sentences. Every other query quotes its passage."""
    lines = sentences(data, scratch).read_text(encoding="utf-8").splitlines()[1:]
    texts, chance = [line.rpartition("\t")[0].strip() for line in lines], random.Random(0)
    with (scratch / "passages.jsonl").open("w", encoding="utf-8") as file:
        for number in range(_PAIRS):
            passage = chance.sample(texts, chance.randint(1, _MOST_SENTENCES))
            query = chance.choice(passage if number % 2 else texts).split()[:_QUERY_WORDS]
            print(json.dumps({"query": " ".join(query), "passage": " ".join(passage)}), file=file)
    return Path(file.name)
