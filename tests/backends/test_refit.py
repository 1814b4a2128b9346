"""TensorRT's refitter: what 8.6 lacks against a double, and the rest on a GPU."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import planforge
from planforge.backends.protocol import BuildRequest, EngineSpec, RefitRequest, Refused
from planforge.backends.tensorrt.refit import Refitter, fill_stripped, refit_plan
from planforge.io import frames
from planforge.shapes.signature import Signature
from support import graphs, refitting, runtimes
from support.projects import Project, command

ONES = np.ones(2, np.float32)


def test_listing_setting_reading_back_and_unsetting():
    library, engine = refitting.library_and_engine()
    refitter = Refitter(library, engine, validate=False, threads=4)
    assert (engine.refitter.weights_validation, engine.refitter.max_threads) == (False, 4)
    assert (refitter.weights(), refitter.prototype("w")) == (["w", "b", "alone"], (2, "float32"))
    refitter.set({"w": 2 * ONES, "alone": ONES})
    assert (refitter.get("w").tolist(), refitter.missing()) == ([2, 2], ["b"])
    with pytest.raises(Refused, match=r"with \['b'\]"):
        refitter.apply()
    refitter.unset("alone")
    refitter.set_by_role("dense", "bias", 3 * ONES)
    refitter.apply(stream=7)
    assert ([a[0] for a in engine.weights.values()], engine.stream) == ([2, 3, 0], 7)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"alon": ONES}, "did you mean alone"),
        ({"b": np.ones(3, np.float32)}, "takes 2 values of float32, not 3 of float32"),
        ({"b": ONES.astype(np.float16)}, "not 2 of float16"),
        ({"b": np.ones(2)}, "is float64"),
    ],
)
def test_nothing_is_set_unless_all_fit(bad, message):
    library, engine = refitting.library_and_engine()
    with pytest.raises(Refused, match=message):
        Refitter(library, engine).set({"w": ONES, **bad})
    assert engine.refitter.staged == {}


def test_device_weights_are_passed_by_address_and_refused_by_old_versions():
    described = {"shape": (2,), "typestr": "<f4", "data": (4096, False)}
    on_device = {"alone": SimpleNamespace(__cuda_array_interface__=described)}
    library, engine = refitting.library_and_engine()
    Refitter(library, engine).set(on_device)
    assert engine.refitter.staged == {"alone": (refitting.DataType.FLOAT, 4096, 2)}
    with pytest.raises(Refused, match=r"8.6.0 cannot refit from device memory"):
        Refitter(*refitting.library_and_engine(old=True)).set(on_device)


def test_a_failed_refit_reports_the_logged_error_and_closes_the_engine():
    library, trt_engine = refitting.library_and_engine()
    trt_engine.fails = True
    session = SimpleNamespace(refitter=lambda *a: Refitter(library, trt_engine, *a), close=list)
    engine = planforge.Engine(None, session)
    refitter = engine.refitter()
    library.errors.append("the weights overflow")
    with pytest.raises(planforge.PlanforgeError, match="the weights overflow"):
        refitter.apply()
    with pytest.raises(planforge.PlanforgeError, match="closed"):
        engine.run({})


def graph_with_weights(folder):
    text = "g (float[2] x) => (float[2] y) { y = Sum(x, w, b, alone) }"
    weights = {"w": ONES, "b": 2 * ONES, "alone": 0 * ONES}
    onnx.save(graphs.model(text, **weights), folder / "model.onnx")
    with (folder / "weights.bin").open("wb") as stream:
        frames.write(stream, None, [weights])


@pytest.mark.parametrize("old", [True, False])
def test_a_plan_is_refitted_by_name_or_through_the_parser(tmp_path, old):
    graph_with_weights(tmp_path)
    spec = EngineSpec(str(tmp_path), Signature((), ()), ())

    def refit(*changed):
        asked = RefitRequest(str(tmp_path), str(tmp_path / "weights.bin"), changed)
        refit_plan(
            refitting.library_and_engine(old)[0], BuildRequest(str(tmp_path), spec, refit=asked)
        )
        return np.fromfile(tmp_path / "model.plan", np.float32).tolist()

    assert refit("w") == [1, 1, 2, 2, 0, 0]
    if old:
        with pytest.raises(Refused, match=r"\['gain'\] changed, but the engine has folded them"):
            refit("w", "gain")


@pytest.mark.parametrize("layer", ["dense", "absent"])
def test_a_bias_without_a_name_is_refitted_by_its_role(tmp_path, layer):
    graph_with_weights(tmp_path)
    library, engine = refitting.library_and_engine(old=True)
    engine.unnamed = ("b",)
    asked = RefitRequest(str(tmp_path), str(tmp_path / "weights.bin"), ("b",), {layer: "b"})
    spec = EngineSpec(str(tmp_path), Signature((), ()), ())
    request = BuildRequest(str(tmp_path), spec, refit=asked)
    if layer == "absent":
        with pytest.raises(Refused, match=r"\['b'\] changed, but the engine has folded"):
            refit_plan(library, request)
    else:
        refit_plan(library, request)
        assert np.fromfile(tmp_path / "model.plan", np.float32).tolist() == [1, 1, 2, 2, 0, 0]


def test_an_old_parser_holds_zero_points_as_floats(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as stream:
        frames.write(stream, None, [{"w": ONES, "b": np.zeros(2, np.int8)}])
    library, engine = refitting.library_and_engine(old=True)
    asked = RefitRequest(str(tmp_path), str(tmp_path / "weights.bin"), ("w",))
    spec = EngineSpec(str(tmp_path), Signature((), ()), ())
    refit_plan(library, BuildRequest(str(tmp_path), spec, refit=asked))
    assert engine.refitter.staged["b"].dtype == np.float32


def test_a_stripped_plan_is_filled_or_refused(tmp_path):
    library, engine = refitting.library_and_engine()
    with pytest.raises(Refused, match="stripped of its weights"):
        fill_stripped(library, engine, tmp_path)
    graph_with_weights(tmp_path)
    fill_stripped(library, engine, tmp_path)
    assert engine.weights["b"].tolist() == [2, 2]


IN_PLACE = """
import json, sys
sys.path.insert(0, sys.argv[1])
import numpy as np, planforge
weights, x = dict(np.load(sys.argv[3])), {"x": np.ones((2, 16), np.float32)}
with planforge.load(sys.argv[2]) as engine:
    before = engine.run(x)["y"]
    refitter = engine.refitter(threads=2)
    assert refitter.roles()
    refitter.set(weights)
    refitter.apply()
    print(json.dumps([before.tolist(), engine.run(x)["y"].tolist()]))
"""


def refittable(*overrides):
    """Settings for one refittable build on real TensorRT."""
    runtimes.require("tensorrt")
    python = runtimes.python_for("tensorrt")
    common = ["backend=tensorrt", "backend.options.refittable=on", "tune.budget.trials=1"]
    return [*common, *overrides, *[f"backend.python={python}"] * bool(python)]


@pytest.mark.gpu
def test_real_tensorrt_refits_a_release_and_a_loaded_engine(tmp_path):
    overrides = refittable("backend.options.cuda_graph=on", "precision=tf32")
    project, python = Project(tmp_path, overrides=overrides), runtimes.python_for("tensorrt")
    earlier = shutil.copytree(project.build().release, tmp_path / "earlier")
    onnx.save(graphs.mlp(seed=1), tmp_path / "model.onnx")
    project.set({"tune.search": "refit", "tune.from": "earlier"})
    assert project.build().manifest["provenance"]["rebuild"]["failed"] == {}
    tensors = graphs.mlp(seed=2).graph.initializer
    np.savez(tmp_path / "w.npz", **{t.name: onnx.numpy_helper.to_array(t) for t in tensors})
    source = Path(planforge.__file__).parent.parent
    printed = command(
        tmp_path, python or sys.executable, "-c", IN_PLACE, source, project.release, "w.npz"
    )
    for seed, actual in enumerate(json.loads(printed.stdout.splitlines()[-1]), 1):
        expected = graphs.run(graphs.mlp(seed), {"x": np.ones((2, 16), np.float32)})["y"]
        np.testing.assert_allclose(actual, expected, atol=2e-2)
    assert json.loads((earlier / "layers.json").read_text())["winner"]
    pythons = ("--python-a", python, "--python-b", python) if python else ()
    arguments = (earlier / "model.plan", project.release, "--max-slowdown", "9", *pythons)
    assert "side by side" in command(tmp_path, "planforge", "diff", *arguments).stdout


@pytest.mark.gpu
def test_real_tensorrt_refits_int8_weights_and_scales(tmp_path):
    # Three of the scores lie near zero, and INT8 rounds those by 10%.
    overrides = refittable("precision=int8", "gate.checks.relative.limit=0.15")
    model = graphs.cnn()
    project = Project(tmp_path, model, {"image": graphs.normal(120, 3, 16, 16)}, overrides)
    shutil.copytree(project.build().release, tmp_path / "earlier")
    for tensor in model.graph.initializer:  # the old scales would clip what these compute
        larger = 2 * onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(larger, tensor.name))
    onnx.save(model, tmp_path / "model.onnx")
    project.set({"tune.search": "refit", "tune.from": "earlier"})
    assert project.build().manifest["provenance"]["rebuild"]["failed"] == {}
