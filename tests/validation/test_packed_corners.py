"""The corners of a packed engine."""

from types import SimpleNamespace

import numpy as np

from planforge.backends.packer import Packer
from planforge.data.sample import Row, Sample
from planforge.shapes.packing import SLOTS, Packing
from planforge.validation.packed_corners import packed_corners


def test_the_fewest_rows_are_reached_and_only_whole_texts_are_scored():
    packing, lengths = Packing("mask", ("mask", "ids"), ()), np.array([16, 7, 9, 5])
    mask = (np.arange(16) < lengths[:, None]).astype(int)
    feed = {"mask": mask, "ids": mask * lengths[:, None], "speaker": lengths}
    largest = Sample(feed, tuple(Row(str(length)) for length in lengths))
    reference = SimpleNamespace(exists=True, run=lambda feed, _: {"y": feed["speaker"]})
    found = packed_corners({"max": largest}, packing, reference)
    fewest, most = found["max nearly all padding"], found["max without padding"]
    assert [row.origin for row in fewest.rows] == ["5", "7"]
    assert fewest.feed["mask"].sum(axis=1).tolist() == [5, 7, 1, 1]
    assert fewest.feed["ids"][:, 0].tolist() == fewest.expected["y"].tolist() == [5, 7, 9, 16]
    packed = (Packer(packing, False).pack(b.feed["mask"], 16)[SLOTS] for b in (fewest, most))
    assert [slots.shape[1] for slots in packed] == [1, 4]
