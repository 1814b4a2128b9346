import json

import numpy as np
import onnx_ir as ir
import pytest

import planforge
from planforge.errors import PlanforgeError
from planforge.graph import interface
from planforge.processing import box_layouts
from planforge.processing.candidates import BoxLayout, decode
from planforge.processing.settings import ImageSettings
from planforge.shapes.signature import Signature, TensorSpec
from planforge.sources import appending
from planforge.sources.settings import ModelSettings, NmsSettings
from support import drawn_shapes, graphs, raw_models, reading
from support.projects import Project

IMAGE = reading.signature(images=("N", 3, 96, 96))


@pytest.mark.parametrize(
    ("shape", "axis", "objectness"),
    [((84, 8400), -2, False), ((25200, 85), -1, True), ((300, 6), -1, False), ((197, 768), 0, 0)],
)
def test_yolo_layouts_are_told_by_their_shapes(shape, axis, objectness):
    specs = TensorSpec("x", "float32", (1, 3, 640, 640)), TensorSpec("y", "float32", (1, *shape))
    found = box_layouts.recognise(Signature(specs[:1], specs[1:]))
    assert ((found.axis, found.settings.objectness) if found else (0, 0)) == (axis, objectness)


@pytest.mark.parametrize("numbers_first", [True, False])
def test_nms_in_the_graph_keeps_what_nms_on_the_host_keeps(numbers_first):
    rng, count = np.random.default_rng(0), 21 if numbers_first else 63
    found = np.hstack([rng.uniform(14, 18, (count, 4)), rng.random((count, 3)) ** 3])
    proto, feed = raw_models.yolo(found, numbers_first), {"images": graphs.normal(2, 3, 32, 32)}
    model, settings = ir.from_proto(proto), NmsSettings(threshold=0.1, iou=0.6)
    layout = box_layouts.recognise(interface.signature(model))
    model = appending.append(ModelSettings(nms=settings), None, model)
    ours = graphs.run(ir.to_proto(model), feed)
    for row, raw in enumerate(graphs.run(proto, feed)["y"]):
        every = decode(BoxLayout("", layout.settings, layout.axis), {"y": raw}, 0.1)
        kept, count = every.suppressed(0.6), ours["count"][row]
        assert 2 < count == len(kept.scores) < len(every.scores)
        np.testing.assert_allclose(ours["boxes"][row, :count], kept.boxes, atol=1e-4)
        assert (ours["labels"][row, :count] == kept.classes).all()
        assert not ours["boxes"][row, count:].any()


def labels(folder, annotations):
    image, classes = ImageSettings(fit="letterbox"), list(drawn_shapes.NAMES)
    named = str(folder / annotations)
    samples = reading.read(folder, IMAGE, image=image, classes=classes, annotations=named)
    return [sample.rows[0].label for sample in samples]


def test_coco_and_yolo_labels_land_on_the_letterboxed_image(tmp_path):
    coco = labels(drawn_shapes.save_samples(tmp_path / "c", 2, "coco"), "instances.json")
    yolo = labels(drawn_shapes.save_samples(tmp_path / "y", 2), "labels")
    _, objects = drawn_shapes.draw(np.random.default_rng(1), (192, 144))
    for label in (coco[0], yolo[0]):
        assert label["classes"] == [kind for kind, _ in objects]
        wanted = np.array([box for _, box in objects]) / 2 + [0, 12, 0, 12]
        np.testing.assert_allclose(label["boxes"], wanted, atol=1e-6)
    assert labels(drawn_shapes.save_samples(tmp_path / "sets/train", 2).parent, ".") == yolo
    (tmp_path / "y/labels/1.txt").write_text("0 40 40 10 10\n")
    with pytest.raises(PlanforgeError, match=r"1\.txt, line 1 .* fractions of the image"):
        labels(tmp_path / "y", "labels")
    content = json.loads((tmp_path / "c/instances.json").read_text())
    for one in content["annotations"]:
        one["iscrowd"] = "0"
    content["categories"][0]["name"] += " "
    (tmp_path / "c/instances.json").write_text(json.dumps(content))
    assert labels(tmp_path / "c", "instances.json") == coco
    content["categories"][0]["name"] = "sqare"
    content["categories"].insert(0, {"id": 0, "name": "unused"})
    (tmp_path / "c/instances.json").write_text(json.dumps(content))
    with pytest.raises(PlanforgeError, match="did you mean square"):
        labels(tmp_path / "c", "instances.json")


def test_a_model_of_poses_is_not_taken_for_a_detector(tmp_path, capsys):
    samples = drawn_shapes.save_samples(tmp_path / "samples", 3)
    Project(tmp_path / "p", raw_models.yolo(np.full((21, 56), 9)), samples / "images")
    assert "Likely tasks: detection" in capsys.readouterr().out
    assert "nms" not in (tmp_path / "p/conf/model/own.yaml").read_text()


@pytest.mark.parametrize("backend", ["ort_cpu", "tensorrt_rtx"])
def test_nms_goes_into_the_engine_where_the_runtime_has_it(tmp_path, backend):
    samples = drawn_shapes.save_samples(tmp_path / "samples", 3)
    model = raw_models.yolo(np.full((21, 7), 0.5))
    Project(tmp_path / "p", model, samples / "images", [f"backend={backend}"])
    assert ("nms" in (tmp_path / "p/conf/model/own.yaml").read_text()) == (backend == "ort_cpu")
    assert "map" in (tmp_path / "p/conf/gate/default.yaml").read_text()


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    pytest.importorskip("torch")
    return drawn_shapes.train(tmp_path_factory.mktemp("detector") / "detector.onnx")


@pytest.mark.extended
@pytest.mark.parametrize(("style", "overrides"), [("yolo", ()), ("coco", ("model.nms=null",))])
def test_an_int8_detector_goes_from_pixels_to_boxes(tmp_path, detector, style, overrides):
    samples = drawn_shapes.save_samples(tmp_path / "samples", 120, style)
    overrides = ("precision=int8", "tune.budget.trials=1", *overrides)
    project = Project(tmp_path / "project", detector, samples, overrides).build()
    [gate] = [gate for gate in project.manifest["gates"] if gate["metric"] == "map"]
    assert gate["reference"] > 0.7
    assert project.manifest["precision_share"]["int8"] > 0.5
    assert len(project.manifest["outputs"]) == (4 if style == "yolo" else 1)
    image, objects = drawn_shapes.draw(np.random.default_rng(5), (400, 300))
    with planforge.load(project.release) as engine:
        found = engine.predict([image])
    ours = sorted(zip(found["boxes"][0].tolist(), found["labels"][0].tolist(), strict=True))
    true = sorted((box, kind) for kind, box in objects)
    assert [kind for _, kind in ours] == [kind for _, kind in true]
    np.testing.assert_allclose([box for box, _ in ours], [box for box, _ in true], atol=12)
