"""Replay and refit through the stages. TensorRT's own refitter is in tests/backends."""

import shutil

import numpy as np
import onnx
import pytest

import planforge
from planforge.errors import PlanforgeError
from planforge.io import frames
from planforge.tuning.winner import read_winner, save_winner
from planforge.workers.client import Worker
from support import faulty, graphs
from support.projects import Project, command


def released(tmp_path, *overrides, model=None, data=None):
    """The search's winner has spinning=off, and a copy of its release is in `earlier`."""
    python = faulty.interpreter(
        tmp_path / "worker", [{"when": {"spinning": "off"}, "latency": 0.5}]
    )
    overrides = [f"backend.python={python}", "tune.budget.trials=4", *overrides]
    project = Project(tmp_path / "project", model, data, overrides)
    project.write("conf/space/quick.yaml", {"knobs": {"spinning": ["on", "off"]}})
    shutil.copytree(project.build().release, project.folder / "earlier")
    return project


def again(project, search, source="earlier"):
    project.set({"tune.search": search, "tune.from": source})
    return project.build().manifest["provenance"]["rebuild"]


def test_a_replay_says_what_it_reached(tmp_path):
    project = released(tmp_path)
    route, model = project.manifest["route"], graphs.mlp()
    assert again(project, "replay")["reached"] == "the same bytes"
    assert ([trial["route"] for trial in project.trials], route["spinning"]) == ([route], "off")
    model.graph.node[0].name = "renamed"
    onnx.save(model, project.folder / "model.onnx")
    assert again(project, "replay")["reached"] == "the same outputs"
    onnx.save(graphs.mlp(seed=1), project.folder / "model.onnx")
    assert again(project, "replay")["reached"] == "within the gates"


def test_a_saved_winner_keeps_each_nodes_precision(tmp_path):
    project = released(tmp_path, "precision=fp16", "precision.pin.fp32=[h_node]")
    command(project.folder, "planforge", "save", "earlier", "conf/winners/main.yaml")
    saved = project.read("conf/winners/main.yaml")
    assert (saved["kept_high"], saved["route"]["spinning"]) == ({"h_node": "fp32"}, "off")
    project.set({"precision.pin.fp32": []})
    assert again(project, "replay", "conf/winners/main.yaml")["reached"] == "the same bytes"
    assert list(project.manifest["kept_high"]) == ["h_node"]
    project.set({"precision.name": "fp32"})
    with pytest.raises(PlanforgeError, match="it is in fp16, which precision=fp32 excludes"):
        project.build()
    with pytest.raises(PlanforgeError, match="is not a saved winner"):
        save_winner(project.release, project.folder / "conf/config.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not a saved winner"),
        ("{format_version: 2, backend: a, route: {}}", "needs an upgrade"),
        ("{format_version: 1, backend: a, route: {}, kept: {}}", "no key 'kept'"),
        ("{format_version: 1, backend: a, route: {b: [1]}}", "single values"),
        ("{format_version: 1, backend: a, route: {}, kept_high: {n: int4}}", "cannot be kept in"),
    ],
)
def test_a_damaged_winner_file(tmp_path, text, message):
    (tmp_path / "winner.yaml").write_text(text)
    with pytest.raises(PlanforgeError, match=message):
        read_winner(tmp_path / "winner.yaml")


def folded(weight):
    text = """g (float[N,1,1,1] x) => (float[N,1,1,1] y) {
        c = Conv(x, w)
        y = BatchNormalization<epsilon=0.0>(c, gain, zero, zero, one)
    }"""
    return graphs.model(text, w=np.full((1, 1, 1, 1), weight), gain=[3.0], zero=[0.0], one=[1.0])


def test_a_refit_sends_the_new_weights_through_the_same_folding(tmp_path):
    project = released(tmp_path, model=folded(2.0), data={"x": graphs.normal(40, 1, 1, 1)})
    onnx.save(folded(4.0), project.folder / "model.onnx")
    assert again(project, "refit")["passed"] == "refit"
    assert planforge.load(project.release).run({"x": np.ones((1, 1, 1, 1))})["y"].item() == 12


def test_a_refit_recalibrates_the_scales(tmp_path):
    project = released(tmp_path, "precision=int8", "gate.checks.relative.limit=0.3")
    larger = graphs.mlp()
    weight = onnx.numpy_helper.to_array(larger.graph.initializer[0])
    larger.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(50 * weight, "w1"))
    onnx.save(larger, project.folder / "model.onnx")
    assert (again(project, "refit")["passed"], len(project.trials)) == ("refit", 1)
    assert project.manifest["precision_share"] == {"int8": 1.0}


def test_a_changed_graph_is_named_and_replayed(tmp_path):
    project = released(tmp_path)
    onnx.save(graphs.mlp(width=48), project.folder / "model.onnx")
    record = again(project, "refit")
    assert record["passed"] == "replay"
    assert "weight 'bias' was FLOAT[32] and is FLOAT[48]" in record["failed"]["refit"]


def test_a_route_that_has_become_inaccurate_fails_a_replay_and_starts_a_search(tmp_path):
    project = released(tmp_path)
    before = project.manifest
    faulty.interpreter(
        tmp_path / "worker", [{"when": {"spinning": "off"}, "output": "scaled"}], "new"
    )
    with pytest.raises(PlanforgeError, match="the replay failed, so nothing is released"):
        again(project, "replay")
    assert project.manifest == planforge.load(project.folder / "earlier").manifest == before
    assert again(project, "refit")["passed"] == "search"
    assert project.manifest["route"]["spinning"] == "on"


@pytest.mark.parametrize(
    ("source", "message"), [(None, "needs it"), ("releases/main", "a copy elsewhere")]
)
def test_the_source_must_be_named_and_outside_the_outputs(tmp_path, source, message):
    with pytest.raises(PlanforgeError, match=rf"(?s)tune.from = .*{message}"):
        again(Project(tmp_path), "replay", source)


def test_a_compiled_engine_is_handed_the_weights_that_changed(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", overrides=["precision=fp16", "tune.budget.trials=2"])
    project.set({"backend.python": faulty.interpreter(tmp_path / "worker", compiles=True)})
    shutil.copytree(project.build().release, project.folder / "plain")
    project.set({"backend.options.refittable": "on"})
    earlier = shutil.copytree(project.build().release, project.folder / "earlier")
    retrained = graphs.mlp()
    retrained.graph.initializer[2].CopyFrom(graphs.mlp(seed=1).graph.initializer[2])
    onnx.save(retrained, project.folder / "model.onnx")
    failed = again(project, "refit", "plain")["failed"]
    assert "without backend.options.refittable=on" in failed["refit"]
    handed, build = {}, Worker.build

    def spy(worker, request):
        with open(request.refit.weights, "rb") as stream:
            [weights] = frames.read(stream)[1]
        handed.update({name: weights[name] for name in request.refit.changed})
        assert earlier.samefile(request.refit.engine)
        build(worker, request)

    monkeypatch.setattr(Worker, "build", spy)
    assert again(project, "refit")["passed"] == "refit"
    [values] = handed.values()
    expected = onnx.numpy_helper.to_array(retrained.graph.initializer[2])
    assert values.tolist() == expected.astype(np.float16).tolist()


def attending_classifier(seed):
    text = """g (float[N,6,16] x) => (float[N,8] y) {
        keys = Transpose<perm=[0,2,1]>(x)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        first = Gather<axis=1>(mixed, token)
        y = Gemm<transB=1>(first, head)
    }"""
    return graphs.model(text, head=graphs.normal(8, 16, seed=seed), token=0)


@pytest.mark.parametrize(
    ("refittable", "earlier_copes", "transposes"),
    [("on", False, False), ("on", True, True), ("off", False, True)],
)
@pytest.mark.extended
def test_a_refittable_gemm_is_untransposed_unless_the_earlier_release_passed_as_exported(
    tmp_path, refittable, earlier_copes, transposes
):
    data, worker = {"x": graphs.normal(60, 6, 16)}, tmp_path / "worker"
    python = faulty.interpreter(worker, compiles=True, refits_transposed=earlier_copes)
    overrides = [f"backend.python={python}", f"backend.options.refittable={refittable}"]
    project = Project(tmp_path / "project", attending_classifier(0), data, overrides)
    shutil.copytree(project.build().release, project.folder / "earlier")
    faulty.interpreter(worker, driver="newer", compiles=True, refits_transposed=False)
    onnx.save(attending_classifier(1), project.folder / "model.onnx")
    assert again(project, "refit")["passed"] == ("refit" if refittable == "on" else "replay")
    head = onnx.load(project.release / "model.onnx").graph.node[-1]
    assert any(a.name == "transB" for a in head.attribute) == transposes
