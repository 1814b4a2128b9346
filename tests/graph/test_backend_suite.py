"""ONNX's own cases, through every pass. Each stays the same, or is refused with a reason."""

import contextlib
import copy
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.loader import load_model_tests

from planforge.backends.protocol import Refused
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.errors import PlanforgeError
from planforge.graph import files, opset, queries
from planforge.graph.metadata import Export
from planforge.graph.reference import Reference
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.observing import observe
from planforge.precision.recipe import Recipe
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from support import graphs
from support.variants import CPU

pytestmark = pytest.mark.extended

# Rounding an input moves their results by a whole step, or by far more than it moved the input.
ILL_CONDITIONED = {"Cast", "CastLike", "Ceil", "Floor", "Mod", "Round", "Tan"}


def difference(actual, expected):
    """The largest of any output, relative to that output's peak."""
    worst = 0.0
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return np.inf
        ours, theirs = (
            np.nan_to_num(a.astype(float), posinf=1e9, neginf=-1e9) for a in (ours, theirs)
        )
        peak = np.abs(theirs[np.abs(theirs) < 1e9]).max(initial=1e-3)
        worst = max(worst, np.abs(ours - theirs).max(initial=0) / peak)
    return worst


def run(file, feed):
    """ONNX Runtime's batch normalization in training mode writes to its inputs."""
    return list(Reference(file).run(copy.deepcopy(feed), "the case").values())


def with_a_product(proto):
    """The cases have no weights, and so nothing to quantize."""
    product = graphs.model(
        "g (float[1,16] product_x) => (float[1,16] product_y) {"
        "product_y = MatMul(product_x, product_w) }",
        product_w=graphs.normal(16, 16),
    )
    joined = onnx.ModelProto()
    joined.CopyFrom(proto)
    joined.graph.MergeFrom(product.graph)
    joined.ir_version = max(joined.ir_version, 4)
    if not any(entry.domain == "" for entry in joined.opset_import):
        joined.opset_import.add(domain="", version=17)
    return joined


def passed_by_onnx_runtime(case, file):
    """The case's inputs and outputs, if it has only tensors and ONNX Runtime gets it right."""
    inputs, outputs = case.data_sets[0]
    if not all(isinstance(a, np.ndarray | np.generic) for a in (*inputs, *outputs)):
        return None
    feed = {v.name: np.asarray(a) for v, a in zip(case.model.graph.input, inputs, strict=False)}
    feed = {"product_x": graphs.normal(1, 16), **feed}
    onnx.save(with_a_product(case.model), file)
    with contextlib.suppress(PlanforgeError, ValueError):  # the latter for strings
        found = run(file, feed)
        if all(isinstance(a, np.ndarray) for a in found) and difference(found[:-1], outputs) < 1e-3:
            return feed, found
    return None


def check(folder, feed, expected):
    """Returns the steps that were not refused."""
    exported = Export(folder / "export")
    try:
        facts = export(ModelSettings(path=str(folder / "source.onnx")), Path, exported)
    except PlanforgeError as error:
        assert "must be tensors of numbers or booleans" in str(error)
        return []
    statistics = observe(
        exported.graph, [Sample(copy.deepcopy(feed), (Row("case"),))], Layout(), True
    )
    rewriter, original = Rewriter(statistics, CPU, {}), files.load(exported.graph)
    is_steady = ILL_CONDITIONED.isdisjoint(node.op_type for node in original.graph)

    def lowered(precision):
        model = rewriter.prepare(original.clone(), precision)
        rewriter.apply(model, Recipe(precision, {}))
        assert model.graph.outputs[-1].producer().inputs[0].name != "product_x"
        return model

    steps = {
        "export": (lambda: original, 1e-3),
        "down": (lambda: opset.convert(original.clone(), 11, 17), 1e-3),
        "up": (lambda: opset.convert(original.clone(), 23, 23), 1e-3),
        "fp16": (lambda: lowered("fp16"), 0.02 if is_steady else 2),
        "int8": (lambda: lowered("int8"), 0.05),
    }
    done = []
    for name, (step, limit) in steps.items():
        try:
            model = step()
        except Refused:
            continue
        if (
            model is original
            or name in ("fp16", "int8")
            or queries.opset(model) != queries.opset(original)
        ):
            proto = ir.to_proto(model)
            onnx.checker.check_model(proto, full_check=True)
            onnx.save(proto, folder / "step.onnx")
            found = difference(run(folder / "step.onnx", feed), expected)
            assert found <= limit or (facts.random_nodes and found < np.inf), f"{name}: {found}"
        done.append(name)
    return done


def test_every_case_is_the_same_or_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    failures, done = {}, []
    for case in cases:
        folder = tmp_path / case.name
        folder.mkdir()
        if passed := passed_by_onnx_runtime(case, folder / "source.onnx"):
            try:
                done += check(folder, *passed)
            except Exception as error:
                failures[case.name] = repr(error)[:300]
    print(Counter(done))
    assert not failures
    # Refusing is no way to pass. Most refusals are of ops that are newer than opset 23.
    assert min(map(done.count, ("export", "up", "fp16", "int8"))) > 1500, Counter(done)
    assert done.count("down") > 1350, Counter(done)  # some 200 cannot be written in opset 17
