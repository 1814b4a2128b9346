"""A server fills up a batch with rows that are all padding."""

import numpy as np
import pytest

import planforge
from planforge.errors import PlanforgeError
from support import graphs
from support.encoders import encoder, texts
from support.projects import Project

DYNAMIC = (
    "release.interface=plain",
    "precision=int8",
    "space.knobs.activations=dynamic",
    "gate.checks={relative: {limit: 0.3}}",
)


def project(folder, penalty, *settings):
    proto = encoder(mask="filled", penalty=penalty)
    return Project(folder, proto, texts(80, 24), DYNAMIC + settings)


@pytest.mark.parametrize("mask", ["auto", "null"])
def test_one_scale_for_the_batch_is_refused_where_an_empty_row_is_nan(tmp_path, mask):
    with pytest.raises(PlanforgeError, match="turns NaN beside rows that are all zeros"):
        project(tmp_path, -np.inf, f"data.mask={mask}").build()


def test_it_ships_where_an_empty_row_is_finite(tmp_path):
    built, feed = project(tmp_path, -1e4).build(), texts(4, 24)
    feed["attention_mask"][-1] = 0
    with planforge.load(built.release) as engine:
        found = engine.run(feed)["y"]
    assert built.manifest["route"]["activations"] == "dynamic"
    expected = graphs.run(encoder(mask="filled", penalty=-1e4), feed)["y"]
    np.testing.assert_allclose(found[:-1], expected[:-1], atol=0.1)
