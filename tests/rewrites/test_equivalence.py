"""Every registered rewrite against the untouched graph, at shapes drawn from a profile."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.backends.local_tools import PlainSession
from planforge.graph import files
from planforge.graph.metadata import Export
from planforge.rewrites.registry import REWRITES
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from support import generated_graphs
from support.variants import CUDA

SEEDS, FEEDS = range(64), 10


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each graph: its export, the sizes that its profile fixes, and feeds with outputs."""
    found = []
    for seed in SEEDS:
        folder, proto = tmp_path_factory.mktemp("graph"), generated_graphs.model(seed)
        onnx.save(proto, folder / "source.onnx")
        export(ModelSettings(path=str(folder / "source.onnx")), Path, Export(folder))
        source, rng = PlainSession(folder / "source.onnx"), np.random.default_rng(seed)
        fixed = {"S": 4, "T": 4} if seed % 3 == 0 else {}
        feeds = [generated_graphs.feed(proto, rng, fixed) for _ in range(FEEDS)]
        found.append((files.load(folder / "graph"), fixed, [(f, source.run(f)) for f in feeds]))
    return found


@pytest.mark.parametrize(
    "route",
    [
        *(f"{kind.name}={value}" for kind in REWRITES for value in kind.values if value != "off"),
        " ".join(
            f"{kind.name}={kind.values[-1 if kind.values[2:] else 0]}"
            for kind in REWRITES
            if kind.exact
        ),
    ],
)
def test_a_rewrite_changes_no_result(cases, tmp_path, route):
    knobs = dict(pair.split("=") for pair in route.split())
    kinds = [kind for kind in REWRITES if kind.name in knobs]
    tolerance = 2e-5 if all(kind.exact for kind in kinds) else 2e-3
    changed = 0
    for seed, (original, fixed, runs) in zip(SEEDS, cases, strict=True):
        model = original
        for kind in kinds:
            result = kind(knobs[kind.name], CUDA, fixed)(model)
            model = result.model if result.modified else model
        if model is not original:
            changed += 1
            ir.save(model, tmp_path / "model.onnx")
            session = PlainSession(tmp_path / "model.onnx")
            for feed, expected in runs:
                np.testing.assert_allclose(
                    session.run(feed)["y"],
                    expected["y"],
                    tolerance,
                    tolerance,
                    True,
                    f"{seed=}",
                    strict=True,
                )
    assert changed > 1, "add its pattern to support/generated_graphs.py"
