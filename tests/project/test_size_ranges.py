"""The profile that `init` proposes."""

import pytest
import yaml

from planforge.graph.reference import Reference
from planforge.project.onboarding import proposal, size_ranges
from support import graphs, sized_models


def proposed(folder, proto, feeds, longest_text=0, runs=True):
    signature, samples, reference = sized_models.opened(folder, proto, feeds)
    reference = reference if runs else Reference(None)
    ranges = size_ranges.propose(signature, samples, reference, longest_text)
    dims = yaml.safe_load(proposal.profile_config(signature, ranges))["main"]["dims"]
    return {dim: tuple(sizes.values()) for dim, sizes in dims.items()}


@pytest.mark.parametrize(
    ("kernel", "longest_text", "expected"),
    [(1, 0, (1, 31, 40)), (5, 50, (5, 31, 50)), (1, 512, (1, 31, 64))],
)
def test_texts_go_from_one_short_one_to_the_longest(tmp_path, kernel, longest_text, expected):
    proto, feeds = sized_models.encoder(64, kernel), sized_models.texts(32, (20, 31, 40))
    assert proposed(tmp_path, proto, feeds, longest_text) == {"n": (1, 32, 32), "s": expected}


def test_texts_that_are_padded_to_one_length_may_be_shorter(tmp_path):
    found = proposed(tmp_path, sized_models.encoder(), sized_models.texts(8, [64]))
    assert found == {"n": (1, 8, 8), "s": (1, 64, 64)}


def test_a_model_that_cannot_be_tried_keeps_the_samples_lengths(tmp_path):
    found = proposed(tmp_path, sized_models.encoder(), sized_models.texts(8, [20, 40]), runs=False)
    assert found == {"n": (1, 8, 8), "s": (20, 40, 40)}


def test_images_keep_their_sizes(tmp_path):
    feeds = [{"x": graphs.normal(4, 1, *size)} for size in ((64, 96), (128, 64), (96, 96))]
    found = proposed(tmp_path, sized_models.hourglass(), feeds)
    assert found == {"n": (1, 4, 4), "h": (64, 96, 128), "w": (64, 96, 96)}


def test_tied_sizes_agree_at_min_opt_and_max(tmp_path):
    """TensorRT refuses a profile in which they do not."""
    found = proposed(tmp_path, sized_models.decoder(), sized_models.STEPS)
    assert (found["past"][::2], found["new"][::2]) == ((0, 20), (1, 8))
    assert found["total"] == tuple(map(sum, zip(found["past"], found["new"], strict=True)))
    found = proposed(tmp_path, sized_models.framer(), sized_models.CLIPS)
    assert found["samples"][0] == 160
    assert found["frames"] == tuple(size // 160 for size in found["samples"])
