"""`release.interface`, from `init` to the loader."""

import json
import shutil

import jsonschema
import numpy as np
import onnx
import pytest

import planforge
from planforge.backends.onnxruntime import cpu_provider
from planforge.backends.packer import Packer
from planforge.errors import PlanforgeError
from planforge.runtime import manifest
from planforge.runtime.self_test import self_test
from planforge.shapes.packing import PLACES, SLOTS
from planforge.tuning.trials import workloads
from support import encoders, faulty, graphs
from support.encoders import encoder, texts
from support.manifests import schema
from support.projects import Project

TO_TUNE = ["compose", "export", "prepare", "calibrate", "tune"]
FORCED = "space.knobs.pack_tokens=on"


def searched(project):
    return [trial["route"].get("pack_tokens") for trial in project.trials]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return Project(folder, encoder(head="tokens"), texts(80, 24), [FORCED]).build()


def test_run_takes_and_returns_what_it_did(packed):
    names = [value.name for value in onnx.load(packed.release / "model.onnx").graph.input]
    assert names == ["input_ids", "attention_mask", "packed_slots", "packed_places"]
    feed = texts(5, 24, seed=3, side="left")
    with planforge.load(packed.release) as engine:
        assert [spec["name"] for spec in engine.manifest["inputs"]] == list(feed)
        found = engine.run({name: array.tolist() for name, array in feed.items()})
    encoders.assert_close(found["y"], graphs.run(encoder(head="tokens"), feed)["y"], feed)
    jsonschema.validate(packed.manifest, schema())
    assert self_test(packed.release, None, 0) < 1e-5


def test_lengths_that_are_rounded_up_do_not_show(packed, monkeypatch):
    monkeypatch.setattr("planforge.backends.protocol.Session.prefers_few_shapes", True)
    feed = texts(5, 13)
    with planforge.load(packed.release) as engine:
        found = engine.run(feed)["y"]
    encoders.assert_close(found, graphs.run(encoder(head="tokens"), feed)["y"], feed)
    assert found.flags.c_contiguous


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_would_spoil_the_other_sequences_is_refused(tmp_path, bad):
    proto = encoder(head="mean")
    lookup = next(node for node in proto.graph.node if list(node.output) == ["h0"])
    lookup.op_type = "Sum"
    lookup.input.append("features")
    dims = ["N", "S", encoders.WIDTH]
    proto.graph.input.append(onnx.helper.make_tensor_value_info("features", 1, dims))

    def feed(count):
        return texts(count, 24) | {"features": graphs.normal(count, 24, encoders.WIDTH)}

    project, batch = Project(tmp_path, proto, feed(80), [FORCED]).build(), feed(4)
    with planforge.load(project.release) as engine:
        encoders.assert_close(engine.run(batch)["y"], graphs.run(proto, batch)["y"], batch)
        batch["features"][2, 0, 0] = bad
        with pytest.raises(PlanforgeError, match="'features' holds NaN or infinity"):
            engine.run(batch)


def test_a_timed_call_packs(packed, monkeypatch):
    calls, pack = [], Packer.pack
    with planforge.load(packed.release) as engine:
        timed = engine._session.stage(texts(5, 24))
        monkeypatch.setattr(Packer, "pack", lambda *given: calls.append(1) or pack(*given))
        timed()
    assert calls == [1]


def test_the_gates_reach_the_most_rows_and_the_fewest(packed):
    gates = packed.manifest["gates"]
    assert {"main.max without padding", "main.max nearly all padding"} <= {g["on"] for g in gates}
    assert [gate["value"] for gate in gates if gate["check"] == "row_leak"] == [0]


def test_the_command_that_builds_it_by_hand_has_the_packed_inputs(tmp_path, monkeypatch):
    def shapes(self, request):
        return " ".join(request.engine.profiles[0].shapes)

    monkeypatch.setattr(cpu_provider.OrtCpu, "command", shapes)
    python = faulty.interpreter(tmp_path / "worker", compiles=True)
    overrides = [FORCED, f"backend.python={python}"]
    project = Project(tmp_path / "project", encoder(), texts(80, 24), overrides).build()
    assert {SLOTS, PLACES} <= set(project.manifest["provenance"]["command"].split())


def test_an_older_loader_refuses_it(packed, monkeypatch):
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 1)
    with pytest.raises(PlanforgeError, match="format version 2"):
        planforge.load(packed.release)


@pytest.mark.extended
def test_it_is_rebuilt_only_under_the_loader_interface(packed, tmp_path):
    project = packed.copy(tmp_path / "copy")
    shutil.copytree(packed.release, project.folder / "earlier")
    project.params(set={"tune": {"search": "refit", "from": "earlier"}, "gate": {"min_samples": 1}})
    project.params(tune={}, space=None)
    project.build(["compose", "tune", "validate", "serialize"])
    assert project.manifest["provenance"]["rebuild"]["passed"] == "refit"
    assert project.manifest["packing"] == packed.manifest["packing"]
    project.edit("conf/release/default.yaml", "interface: loader", "interface: plain")
    with pytest.raises(PlanforgeError, match=r"it is packed, but.*release\.interface=loader"):
        project.build(["compose", "tune"])


def test_the_first_guess_packs(tmp_path, capsys):
    project = Project(tmp_path, encoder(), texts(80, 24))
    assert "release.interface: loader" in capsys.readouterr().out
    assert searched(project.build(TO_TUNE)) == ["on", "off"]


@pytest.mark.parametrize(
    ("batch", "tries_both"), [(8, True), pytest.param(512, False, marks=pytest.mark.extended)]
)
def test_on_a_gpu_a_small_batch_is_tried_without_packing_too(tmp_path, batch, tries_both):
    python = faulty.interpreter(tmp_path / "worker", on_gpu=True)
    settings = [f"backend.python={python}", f"profile.main.dims={{N: {batch}, S: 24}}"]
    settings.append("tune.budget.trials=3")
    project = Project(tmp_path / "project", encoder(), texts(80, 24), settings)
    guess, *others = (trial["route"] for trial in project.build(TO_TUNE).trials)
    assert guess["pack_tokens"] == "on"
    assert (guess | {"pack_tokens": "off"} in others) == tries_both


def test_outputs_for_each_token_are_packed_only_if_the_gates_know_the_mask(tmp_path):
    settings = [FORCED, "data.mask=null", "release.interface=loader"]
    project = Project(tmp_path, encoder(head="tokens"), texts(80, 24), settings)
    with pytest.raises(PlanforgeError, match=r"Set data\.mask=attention_mask"):
        project.build(TO_TUNE)


def test_an_output_that_the_gates_compare_on_padding_is_not_packed(tmp_path):
    proto = encoder(head="y = ReduceMax<axes=[2], keepdims=0>(h2)", dims="N,24")
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 24
    project = Project(tmp_path, proto, texts(80, 24)).build()
    assert searched(project) == [None, None]
    assert any("compare 'y' on padding" in step for step in project.manifest["next_steps"])


def test_init_takes_packing_with_the_interface_that_it_writes(tmp_path):
    project = Project(tmp_path, encoder(), texts(80, 24), [FORCED, "backend=auto"])
    assert project.read("conf/release/default.yaml")["interface"] == "loader"


def test_a_second_search_takes_the_first_ones_study(packed, tmp_path, monkeypatch):
    monkeypatch.delattr("planforge.rewrites.packing.packing_study.study")
    project = packed.copy(tmp_path / "copy").build(["tune", "validate", "serialize"])
    assert project.manifest["packing"] == packed.manifest["packing"]


def test_without_padding_to_skip_the_model_is_not_studied(tmp_path, monkeypatch):
    monkeypatch.delattr("planforge.rewrites.packing.packing_study.study")
    project = Project(tmp_path, encoder(), texts(80, 24, shortest=22)).build()
    assert searched(project) == [None, None]
    assert any("Packing was not tried" in step for step in project.manifest["next_steps"])


@pytest.mark.parametrize(("interface", "is_all"), [("loader", True), ("plain", False)])
def test_text_of_one_padded_length_is_timed_on_all_batches_if_it_may_be_packed(
    tmp_path, monkeypatch, interface, is_all
):
    made, workload = [], workloads.workload

    def watched(*arguments, **named):
        made.append(workload(*arguments, **named))
        return made[-1]

    monkeypatch.setattr(workloads, "workload", watched)
    settings = [f"release.interface={interface}", "profile.main.dims={N: 4, S: 24}"]
    Project(tmp_path, encoder(), texts(80, 24), settings).build(TO_TUNE)
    assert {feed["input_ids"].shape for feed in made[0].feeds} == {(4, 24)}
    assert (len(made[0].feeds) > 2) == is_all


@pytest.mark.extended
@pytest.mark.parametrize(("longest", "is_fixed"), [(28, True), (64, False)])
def test_a_compiler_gets_rows_of_one_length_unless_they_stay_empty(tmp_path, longest, is_fixed):
    python = faulty.interpreter(tmp_path / "worker", [], compiles=True, on_gpu=True)
    dims = f"{{N: {{min: 1, opt: 4, max: 8}}, S: {{min: 2, opt: 24, max: {longest}}}}}"
    settings = [FORCED, f"backend.python={python}", f"profile.main.dims={dims}"]
    project = Project(tmp_path / "project", encoder(), texts(80, 24), settings).build()
    assert project.manifest["packing"]["one_length"] == is_fixed
    with planforge.load(project.release) as engine:
        built = engine._session.spec.as_built().profiles[0].shapes
        assert {(r.min[-1], r.max[-1]) for r in built.values()} == {
            (longest if is_fixed else 2, longest)
        }
        for feed in (texts(1, 3), texts(8, 13), texts(5, longest)):
            encoders.assert_close(engine.run(feed)["y"], graphs.run(encoder(), feed)["y"], feed)


@pytest.mark.extended
def test_under_plain_the_summary_says_what_it_would_gain(tmp_path, capsys):
    project = Project(tmp_path, encoder(), texts(80, 24), ["release.interface=plain"]).build()
    assert "With release.interface=loader it can be left out" in capsys.readouterr().out
    assert (project.manifest["format_version"], searched(project)) == (1, [None, None])
    project.set({"space": {"knobs": {"pack_tokens": "on"}}})
    with pytest.raises(PlanforgeError, match=r"needs release\.interface=loader"):
        project.build(["compose"])


@pytest.mark.extended
def test_a_model_that_reads_its_padding_is_not_packed(tmp_path):
    project = Project(tmp_path, encoder(head=encoders.UNMASKED_MEAN), texts(80, 24))
    assert searched(project.build(TO_TUNE)) == [None, None]
    notes = json.loads((tmp_path / "build/main/finalists/shortlist.json").read_text())["notes"]
    assert any("'y' depends on the padding" in note for note in notes)
    project.set({"backend": {"options": {"pack_tokens": "on"}}})
    with pytest.raises(PlanforgeError, match="cannot be packed, as its output"):
        project.build(["compose", "tune"])


@pytest.mark.extended
def test_left_padding_under_a_window_is_not_packed(tmp_path):
    project = Project(tmp_path, encoder(mask="window"), texts(80, 40, side="left"))
    assert searched(project.build(TO_TUNE)) == [None, None]
    notes = json.loads((tmp_path / "build/main/finalists/shortlist.json").read_text())["notes"]
    assert any("position 0, which is padding in the samples" in note for note in notes)


@pytest.mark.extended
def test_packing_still_ships_when_int8_fails_validation(tmp_path):
    rules = [
        {"when": {"precision": "int8"}, "output": "wrong_at_max", "latency": 0.25},
        {"when": {"pack_tokens": "on"}, "latency": 0.5},
    ]
    python = faulty.interpreter(tmp_path / "worker", rules)
    dims = "{N: {min: 1, opt: 8, max: 32}, S: 24}"
    settings = [f"backend.python={python}", f"profile.main.dims={dims}", "precision=auto"]
    settings += ["tune.budget.trials=16", "gate.checks={relative: {limit: 0.3}}"]
    project = Project(tmp_path / "project", encoder(), texts(160, 24), settings).build()
    assert project.trials[0]["changes"].items() >= {"precision": "int8"}.items()
    assert project.trials[0]["status"] == "passed"
    assert project.manifest["changes"]["pack_tokens"] == "on"
    assert "precision" not in project.manifest["changes"]


def test_a_model_without_a_mask_stays_plain(tmp_path):
    Project(tmp_path)
    assert "interface: plain" in (tmp_path / "conf/release/default.yaml").read_text()
