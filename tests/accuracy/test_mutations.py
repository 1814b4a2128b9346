"""Right outputs, corrupted in many ways. What each gate lets through is the manual's table."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from planforge.accuracy import row_leaks
from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import CheckSettings, DetectionSettings, GateSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.shapes.signature import Signature, TensorSpec
from support import graphs

SAMPLES, BATCH, LARGEST = 128, 8, 16
NOISE = {"fp16": 1e-3, "int8": 1e-2}


def accuracy(outputs, labels):
    return float(np.mean(outputs["y"].argmax(1) == labels))


def boxes_beside_scores(x):
    """[batch, 3 detections, 4 + 2 classes], with a detection in every sample."""
    x = np.concatenate([x, x[:, ::-1]], 1)[:, :18].reshape(-1, 3, 6)
    boxes = [320, 320, 90, 90] + x[..., :4] * [200, 200, 20, 20]
    return np.concatenate([boxes, 1 / (1 + np.exp(-x[..., 4:] - [2, -1]))], 2)


def true_boxes(index, y):
    sure = y[y[:, 4:].max(1) > 0.5]
    corners = np.hstack([sure[:, :2] - sure[:, 2:4] / 2, sure[:, :2] + sure[:, 2:4] / 2])
    corners += 8 * np.sin(index + np.arange(4))  # no model meets its labels exactly
    classes, size = sure[:, 4:].argmax(1).tolist(), [2000, 2000]
    return {"boxes": corners.clip(0), "classes": classes, "crowds": [0] * len(sure), "size": size}


def sequence(x):
    """[batch, 6 tokens, frames or pixels, 10 classes]."""
    return np.stack([np.roll(x, 3 * step, 1) for step in range(6)], 1)


@dataclass(frozen=True)
class Case:
    checks: dict = field(default_factory=dict)
    output: str = "y"
    model: object = lambda x: x
    maskable: bool = True
    label: object = lambda index, outputs: index % 9
    rest: object = lambda y: {}  # further outputs of the same layer


DETECTION = DetectionSettings("y", "y", None, None, "..., :4", "..., 4:", activation="none")
TAGS = ("O", *(f"{mark}-{kind}" for kind in "ABCDE" for mark in "BI"))[:10]
GATES = {
    "default": Case(),
    "default, boxes beside scores": Case(model=boxes_beside_scores, maskable=False),
    "default, logits": Case(output="logits"),
    "classification": Case({"classification": CheckSettings()}),
    "top_k": Case({"top_k": CheckSettings(k=3)}),
    "f1": Case({"f1": CheckSettings()}),
    "custom": Case({"custom": CheckSettings(function=f"{__name__}:accuracy")}),
    "embedding": Case({"embedding": CheckSettings()}),
    "rank": Case({"rank": CheckSettings(slice="0")}),
    "detection": Case(
        {"detection": CheckSettings(detection=DETECTION, axis=-1)},
        model=boxes_beside_scores,
        maskable=False,
    ),
    "map": Case(
        {"map": CheckSettings(detection=DETECTION, axis=-1)},
        model=boxes_beside_scores,
        maskable=False,
        label=true_boxes,
    ),
    "entities": Case({"entities": CheckSettings(names=TAGS)}, model=sequence),
    "answers": Case({"answers": CheckSettings(output="y")}, rest=lambda y: {"end_logits": y}),
    "scores": Case({"scores": CheckSettings()}),
    "miou": Case({"miou": CheckSettings(axis=-1)}, model=sequence),
    "psnr": Case({"psnr": CheckSettings()}, model=sequence),
    "wer": Case(
        {"wer": CheckSettings(names=tuple("_|abc|defg"))}, model=sequence, label=lambda *_: None
    ),
}


def one_slice(y, first):
    y[..., -2:] = 0


def one_class(y, first):
    y[..., -2] *= -1


def one_row(y, first):
    y[3] *= not first


def rows_swapped(y, first):
    y[[0, 1]] = y[[1, 0]] if first else y[[0, 1]]


def leak(y, first):
    y[0] += 0.01 * y[2]


def scale(y, first):
    y *= 1.5


def beside_a_mask(y, first):
    y[..., :-1] *= 1.5


def largest_shape(y, first):
    y[-1] *= len(y) != LARGEST


MUTATIONS = {
    "A slice of every row is zero": one_slice,
    "One class has the wrong sign": one_class,
    "One row of the whole set is zero": one_row,
    "Two rows of the whole set are swapped": rows_swapped,
    "1% of one row leaks into another": leak,
    "All values are 1.5 times too large": scale,
    "The same, beside a mask of -1e9": beside_a_mask,
    "One row is zero, only at the largest shape": largest_shape,
}


def passes(case, precision, mutation=None):
    """As `validate` judges: the acceptance set, the largest corner, and that corner's rows."""
    x = graphs.normal(SAMPLES + LARGEST, 10, seed=7)
    x += 3 * np.eye(10, dtype=np.float32)[np.arange(len(x)) % 9]
    x = x / 3 if case.model is boxes_beside_scores else x

    def model(x):
        y = np.array(case.model(x), np.float32)
        if mutation is beside_a_mask:
            y[..., -1] = -1e9
        return y

    def engine(feed):
        y = model(feed["x"] + NOISE[precision] * np.sin(1e4 * feed["x"]))
        if mutation:
            mutation(y, np.array_equal(feed["x"], x[:BATCH]))
        return {case.output: y} | case.rest(y)

    def batch(start, size):
        part = x[start : start + size]
        outputs = enumerate(model(part), start)
        rows = tuple(Row(f"row {i}", case.label(i, y), str(i // 4)) for i, y in outputs)
        return Sample(
            {"x": part}, rows, expected={case.output: model(part)} | case.rest(model(part))
        )

    outputs = batch(0, 1).expected
    specs = tuple(TensorSpec(name, "float32", ("N", *y.shape[1:])) for name, y in outputs.items())
    gate = Gate.of(GateSettings(case.checks), Signature((), specs), Layout())
    scores = gate.measure([batch(start, BATCH) for start in range(0, SAMPLES, BATCH)], engine)
    if not all(result.passed for result in gate.judge(scores, "acceptance", precision)):
        return False
    gate, corner = gate.for_corners(scores), batch(SAMPLES, LARGEST)
    results = gate.judge(gate.measure([corner], engine), "max")
    return all(r.passed for r in results + row_leaks.judge(corner, Layout(), engine, "max"))


def passing(precision, mutation, names=GATES):
    suited = (name for name in names if GATES[name].maskable or mutation is not beside_a_mask)
    return [name for name in suited if passes(GATES[name], precision, mutation)]


SLOW = ["map", "entities", "scores", "miou", "wer"]  # each imports its field's library
in_two_groups = pytest.mark.parametrize(
    "gates",
    [[name for name in GATES if name not in SLOW], pytest.param(SLOW, marks=pytest.mark.extended)],
    ids=["quick", "slow"],
)


def test_every_task_is_here():
    assert set(TASKS) <= set(GATES)


@in_two_groups
def test_rounding_passes(gates):
    assert passing("fp16", None, gates) == gates
    assert set(passing("int8", None, gates)) >= {name for name in gates if GATES[name].checks}


@in_two_groups
@pytest.mark.parametrize("name", MUTATIONS)
def test_every_gate_refuses_a_corrupted_fp16_engine(name, gates):
    assert passing("fp16", MUTATIONS[name], gates) == []


@pytest.mark.extended
@pytest.mark.parametrize("name", MUTATIONS)
def test_the_manual_says_what_passes_in_int8(name):
    missed = ", ".join(f"`{gate}`" for gate in passing("int8", MUTATIONS[name])) or "none"
    manual = (Path(__file__).parents[2] / "docs" / "gates.md").read_text()
    assert f"| {name} | none | {missed} |" in manual
