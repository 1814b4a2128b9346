"""Every registered rewrite against the untouched graph, at shapes drawn from a profile."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from planforge.backends.local_tools import PlainSession
from planforge.graph import files
from planforge.graph.metadata import Export
from planforge.rewrites.narrow_inputs import NarrowInputs
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.rewrites.registry import REWRITES
from planforge.rewrites.shapes.fold_resizes import FoldResizes
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from support import encoders, generated_graphs
from support.variants import CUDA, exported

SEEDS, FEEDS = range(64), 10
# These change a graph's inputs, or act only after another, so they have tests of their own.
IN_PLACE = [kind for kind in REWRITES if kind not in (PackTokens, NarrowInputs, FoldResizes)]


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
        runs = [(f, source.run(f), generated_graphs.rounding(proto, f)) for f in feeds]
        found.append((files.load(folder / "graph"), fixed, runs))
    return found


@pytest.mark.parametrize(
    "route",
    [
        *(f"{kind.name}={value}" for kind in IN_PLACE for value in kind.values if value != "off"),
        " ".join(
            f"{kind.name}={kind.values[-1 if kind.values[2:] else 0]}"
            for kind in IN_PLACE
            if kind.exact
        ),
    ],
)
def test_a_rewrite_changes_no_result(cases, tmp_path, route):
    knobs = dict(pair.split("=") for pair in route.split())
    kinds = [kind for kind in REWRITES if kind.name in knobs]
    tolerance = 2e-5 if all(kind.exact for kind in kinds) else 2e-3
    shifts_scores, changed = "fold_attention_biases" in knobs, 0
    for seed, (original, fixed, runs) in zip(SEEDS, cases, strict=True):
        model = original
        for kind in kinds:
            result = kind(knobs[kind.name], CUDA, fixed)(model)
            model = result.model if result.modified else model
        if model is not original:
            changed += 1
            ir.save(model, tmp_path / "model.onnx")
            session = PlainSession(tmp_path / "model.onnx")
            for feed, expected, rounding in runs:
                np.testing.assert_allclose(
                    session.run(feed)["y"],
                    expected["y"],
                    tolerance,
                    tolerance + rounding * shifts_scores,
                    True,
                    f"{seed=}",
                    strict=True,
                )
    assert changed > 1, "add its pattern to support/generated_graphs.py"


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.extended] * (n % 5 > 0)) for n in range(16)]
)
def test_packing_changes_no_result_alone_or_with_the_exact_rewrites(tmp_path, seed):
    rng = np.random.default_rng(seed)
    positions, head = [*encoders.POSITIONS][seed % 4], [*encoders.HEAD_KINDS][seed // 4]
    sizes = [{}, {}, {"S": 12}, {"N": 6}, {"N": 6, "S": 12}][(seed + seed // 4) % 5]
    fixed = sizes if seed % 2 else {}  # by the profile, and otherwise by the graph
    dims = ",".join(str(name if fixed else sizes.get(name, name)) for name in "NS")
    mask, penalty = [*encoders.MASKS][rng.integers(3)], rng.choice([-1e4, np.finfo(np.float32).min])
    proto = encoders.encoder(positions, mask, head, dims, np.float32(penalty))
    original = files.load(exported(tmp_path, proto).graph)
    study = PackTokens(dialect=CUDA).examine(original)
    packed = rewritten = PackTokens(dialect=CUDA, study=study)(original).model
    for kind in (kind for kind in IN_PLACE if kind.exact):
        rewritten = kind(kind.values[-1 if kind.values[2:] else 0], CUDA, fixed)(rewritten).model
    source = PlainSession(tmp_path / "source.onnx")
    for model in (packed, rewritten):
        ir.save(model, tmp_path / "model.onnx")
        run = PlainSession(tmp_path / "model.onnx").run
        for index, side in enumerate(["right", "left", "anywhere"] * 2):
            drawn = dict(zip("NS", rng.integers(1, [13, 15]), strict=True)) | sizes
            feed = encoders.texts(drawn["N"], drawn["S"], seed, side)
            found = encoders.run_packed(run, study.packing, feed, index > 2 and "S" not in sizes)
            encoders.assert_close(found, source.run(feed)["y"], feed)
