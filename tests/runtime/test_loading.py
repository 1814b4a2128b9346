import json
import multiprocessing
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

import planforge
from planforge.backends.protocol import Platform
from planforge.runtime.verify import check_compatible, verify
from support import graphs
from support.projects import Project


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Project(
        tmp_path_factory.mktemp("loading"), graphs.transformer(), graphs.tokens(60)
    ).build()


@pytest.fixture
def release(built, tmp_path):
    return shutil.copytree(built.release, tmp_path / "release")


def test_a_release_matches_the_reference(release):
    feed = graphs.tokens(5, seed=1)
    with planforge.load(release) as engine:
        outputs = engine.run({name: array.astype(np.int32) for name, array in feed.items()})
        assert engine.manifest == json.loads((release / "manifest.json").read_text())
    expected = graphs.run(graphs.transformer(), feed)
    np.testing.assert_allclose(outputs["hidden"], expected["hidden"], atol=1e-4)
    with pytest.raises(planforge.PlanforgeError, match="closed"):
        engine.run(feed)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (graphs.tokens(33), r"'input_ids' has shape \[33, 12\]; profile 'main' takes \[1, 1\] to"),
        ({"input_ids": graphs.tokens(2)["input_ids"]}, "'attention_mask' is missing"),
        (graphs.tokens(2) | {"extra": 1}, "no input 'extra'"),
        (graphs.tokens(2) | {"input_ids": np.full((2, 12), 1.5)}, "would change its values"),
        (graphs.tokens(2) | {"input_ids": np.ones((3, 12), int)}, "dimension 'N' is 2"),
        (np.ones((2, 12)), r"Call run\({'input_ids': array, 'attention_mask': array}\)"),
        (None, "takes the inputs by name"),
        (graphs.tokens(2) | {"input_ids": [[1, 2], [3]]}, "'input_ids' differ in length"),
        (graphs.tokens(2) | {"input_ids": "a text"}, "'input_ids'"),
        (graphs.tokens(2) | {"input_ids": None}, "'input_ids'"),
    ],
)
def test_other_inputs_are_refused_by_name(release, feed, message):
    with pytest.raises(planforge.PlanforgeError, match=message):
        planforge.load(release).run(feed)


@pytest.mark.parametrize(
    "wrong", [{"folder": None}, {"key": b"a key"}, {"device": "cuda:0"}, {"max_cuda_graphs": -1}]
)
def test_a_wrong_argument_of_load_is_named(built, wrong):
    with pytest.raises(planforge.PlanforgeError, match=f"`{next(iter(wrong))}` is"):
        planforge.load(**{"folder": built.release} | wrong)


def test_a_child_forked_during_a_run_is_told_so_and_can_load_again(built):
    busy, idle, feed = (
        planforge.load(built.release),
        planforge.load(built.release),
        graphs.tokens(2),
    )
    running, forked = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            running.set()
            forked.wait()
            return feed["input_ids"]

    def in_child():
        with pytest.raises(planforge.PlanforgeError, match="forked while another thread"):
            busy.run(feed)
        busy.close()
        again = planforge.load(built.release)
        np.testing.assert_array_equal(idle.run(feed)["hidden"], again.run(feed)["hidden"])

    thread = threading.Thread(target=busy.run, args=[feed | {"input_ids": Slow()}])
    thread.start()
    running.wait()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    forked.set()
    thread.join()
    child.join(60)
    assert child.exitcode == 0
    assert busy.run(feed)["hidden"].shape[0] == 2


def edit_manifest(release, change):
    manifest = json.loads((release / "manifest.json").read_text())
    change(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: (r / "model.onnx").write_bytes(b"x"), "model.onnx has changed"),
        (lambda r: (r / "report.html").unlink(), "report.html is missing"),
        (lambda r: (r / "extra.so").touch(), "extra.so is not in the manifest"),
        (lambda r: (r / "manifest.json").unlink(), "not a release"),
        (lambda r: (r / "manifest.json").write_text("{"), "damaged"),
        (lambda r: edit_manifest(r, lambda m: m["files"].update({"../x": ""})), "leads outside"),
        (lambda r: edit_manifest(r, lambda m: m["backend"].update(plugins=["/x.so"])), "outside"),
        (lambda r: edit_manifest(r, lambda m: m.update(format_version=99)), "Upgrade planforge"),
    ],
)
def test_a_damaged_release_is_refused(release, damage, message):
    damage(release)
    with pytest.raises(planforge.PlanforgeError, match=message):
        planforge.load(release)


@pytest.mark.parametrize(
    ("options", "version", "capability", "fits"),
    [
        ({}, "8.6.0", "9.0", True),
        ({}, "11.1.0", "8.9", False),
        ({}, "8.6.1", "9.0", False),
        ({}, "8.6.0", "8.9", False),
        ({"version_compatible": "on"}, "10.3.0", "9.0", True),
        ({"version_compatible": "on"}, "8.5.0", "9.0", False),
        ({"hardware_compatibility": "ampere_plus"}, "8.6.0", "8.6", True),
        ({"hardware_compatibility": "ampere_plus"}, "8.6.0", "7.5", False),
    ],
)
def test_compatibility_of_plans(release, options, version, capability, fits):
    manifest = verify(release)
    built = {"versions": {"runtime": "8.6.0"}, "compute_capability": "9.0", "options": options}
    manifest = replace(manifest, backend=replace(manifest.backend, name="tensorrt", **built))
    try:
        check_compatible(manifest, Platform("tensorrt", {"runtime": version}, "GPU", capability))
        message = None
    except planforge.PlanforgeError as error:
        message = str(error).partition(". Build")[0]
    refusal = (
        f"built for TensorRT 8.6.0 on compute capability 9.0, this is {version} on {capability}"
    )
    assert message == (None if fits else refusal)


def test_an_older_onnx_runtime_is_warned_of(release):
    with pytest.warns(UserWarning, match=r"the older 1\.2\.0\. Check it with"):
        check_compatible(verify(release), Platform("ort_cpu", {"runtime": "1.2.0"}, "CPU"))
