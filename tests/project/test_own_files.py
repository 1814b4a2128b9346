"""From `init` with a user's model and samples to a release."""

import contextlib
import os
import shutil

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import planforge
from planforge.data.settings import DataSettings, TokenizerSettings
from planforge.errors import PlanforgeError
from planforge.graph import files
from planforge.project import backend_probe
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.tuning import retiming
from planforge.workers.client import Worker
from support import graphs, reading, runtimes
from support.projects import Project, command


def image_folder(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), np.uint8)
    for index, array in enumerate(pixels):
        (folder / str(index % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(folder / str(index % 3) / f"{index}.png")
    return pixels.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("raw", [False, True])
def test_images_with_the_normalization_outside_or_inside(tmp_path, raw):
    pixels = image_folder(tmp_path / "photos")[:2]
    overrides = ["model.input_types.image=uint8"] * raw
    project = Project(tmp_path, graphs.cnn(), tmp_path / "photos", overrides).build()
    image = yaml.safe_load((tmp_path / "conf/data/own.yaml").read_text())["image"]
    mean, std = (np.reshape(image[key], (3, 1, 1)) for key in ("mean", "std"))
    normalized = ((pixels / 255 - mean) / std).astype(np.float32)
    actual = planforge.load(project.release).run({"image": pixels if raw else normalized})
    expected = graphs.run(graphs.cnn(), {"image": normalized})
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)


@pytest.mark.extended
def test_a_stray_vocabulary_does_not_stop_a_project_of_arrays(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]")
    assert Project(tmp_path, graphs.transformer(), graphs.tokens(20)).build().manifest["gates"]


def test_the_backend_that_init_found_is_not_probed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(backend_probe, "BACKENDS", ["ort_cpu"])
    project = Project(tmp_path, overrides=["backend=auto"])
    monkeypatch.setattr(backend_probe, "probe", lambda *_: pytest.fail("probed again"))
    project.build(["compose"])
    assert "ort_cpu" in (tmp_path / "build/_config/tune/main.json").read_text()


def test_checks_written_after_init_replace_the_task_that_it_found(tmp_path):
    text = "g (float[N,3,4,7] x) => (float[N,5,4,7] logits) { logits = Conv(x, w) }"
    model = graphs.model(text, w=graphs.normal(5, 3, 1, 1))
    project = Project(tmp_path, model, {"x": graphs.normal(20, 3, 4, 7)})
    assert "miou" in (tmp_path / "conf/gate/default.yaml").read_text()
    project.write("conf/gate/default.yaml", "checks: {lInf: {limit: 0.5}}")
    checks = {gate["check"] for gate in project.build().manifest["gates"]}
    assert checks & {"lInf", "miou"} == {"lInf"}


def test_texts_find_the_tokenizer_and_give_the_profile(tmp_path):
    reading.save_tokenizer(tmp_path / "tokenizer.json")
    lines = ("good " * a + "bad " * b for a in range(1, 6) for b in range(1, 6))
    (tmp_path / "texts.txt").write_text("\n".join(lines))
    [profile] = (
        Project(tmp_path, graphs.transformer(), tmp_path / "texts.txt").build().manifest["profiles"]
    )
    assert profile["shapes"]["input_ids"] == {"min": [1, 1], "opt": [8, 6], "max": [32, 128]}


def test_the_config_beside_a_vocabulary_is_watched(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]")
    settings = DataSettings(format="random", tokenizer=TokenizerSettings("vocab.txt"))
    ids = []
    for config in ("{}", '{"do_lower_case": false}'):
        (tmp_path / "tokenizer_config.json").write_text(config)
        ids.append(UserFiles(Workspace(tmp_path)).data_ids(settings))
    assert ids[0] != ids[1]


def test_random_data_is_marked_and_never_calibrates(tmp_path, capsys):
    project = Project(tmp_path, data=False, overrides=["precision=auto"]).build()
    assert project.manifest["random_data"]
    assert "validated on random data only" in capsys.readouterr().out
    assert "int8" not in {trial["route"]["precision"] for trial in project.trials}
    project.params(precision="int8")
    with pytest.raises(PlanforgeError, match="cannot be calibrated on random data"):
        project.build()


def test_side_files_count_and_never_grow(tmp_path):
    source = tmp_path / "elsewhere" / "m.pb"
    source.parent.mkdir()
    onnx.save(
        graphs.mlp(width=512),
        source,
        "protobuf",
        save_as_external_data=True,
        location="weights.bin",
    )
    project = Project(tmp_path / "project", source, with_dvc=False)

    def exported():
        manifest = project.build().manifest
        export_slice = (project.folder / "build/_config/export/main.json").read_text()
        return export_slice, manifest["files"]["model.onnx"]

    first = exported()
    assert exported() == first
    with source.with_name("weights.bin").open("r+b") as stream:
        stream.seek(-2, os.SEEK_END)
        stream.write(b"\x11")
    assert all(new != old for new, old in zip(exported(), first, strict=True))
    source.with_name("weights.bin").unlink()
    with pytest.raises(PlanforgeError, match=r"weights.bin"):
        project.build()


def test_a_model_too_large_for_one_file_is_searched_and_refitted(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_INLINE_LIMIT", 1000)
    monkeypatch.setattr(retiming, "_MOST_BYTES", 1000)
    loaded, load = [0], Worker.load

    @contextlib.contextmanager
    def counted(worker, spec):
        loaded.append(loaded[-1] + 1)
        with load(worker, spec) as engine:
            yield engine
        loaded.append(loaded[-1] - 1)

    monkeypatch.setattr(Worker, "load", counted)
    overrides = ["precision=auto", "tune.budget.trials=4"]
    project = Project(tmp_path, graphs.mlp(width=512), overrides=overrides).build()
    assert max(loaded) == 1 and project.manifest["speedup"]
    assert "model.onnx.data" in project.manifest["files"]
    assert {"fp32", "int8"} <= {trial["route"]["precision"] for trial in project.trials}
    shutil.copytree(project.release, tmp_path / "earlier")
    project.set({"tune.search": "refit", "tune.from": "earlier"})
    assert project.build().manifest["provenance"]["rebuild"]["passed"] == "refit"
    os.link(tmp_path / "build/_exports/main/model/graph/model.onnx.data", tmp_path / "cached")
    with pytest.raises(PlanforgeError, match="is a link"):
        project.build(["calibrate"])


def test_linked_weights_are_refused_with_the_fix(tmp_path):
    source = tmp_path / "m.onnx"
    onnx.save(graphs.mlp(width=512), source, save_as_external_data=True, location="weights.bin")
    os.link(tmp_path / "weights.bin", tmp_path / "cached")
    with pytest.raises(PlanforgeError, match=r"weights.bin is a link(?s:.*)cache.type"):
        Project(tmp_path / "project", source).build()


@pytest.mark.extended
def test_check_names_the_nodes_that_the_parser_refuses(tmp_path):
    runtimes.require("tensorrt_rtx", to_run=False)
    onnx.save(graphs.transformer(), tmp_path / "good.onnx")
    assert "accepts all" in command(tmp_path, "planforge", "check", "good.onnx").stdout
    text = "g (float[N,4,4] x) => (float[N] y) { r = Relu(x)  y = Det(r) }"
    onnx.save(graphs.model(text), tmp_path / "bad.onnx")
    done = command(tmp_path, "planforge", "check", "bad.onnx", check=False)
    assert done.returncode
    assert "node 'y_node'" in done.stdout
