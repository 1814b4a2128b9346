"""Under `activations=dynamic`, no row's values change another row's result."""

import numpy as np
import pytest

import planforge
from planforge.precision.sensitivity import group_errors
from planforge.precision.sensitivity.simulation import simulator
from support import graphs
from support.encoders import encoder, texts
from support.projects import Project
from support.variants import CPU, Calibrated

FORMS = {
    "tokens": ("N,6,32", "product = MatMul(x, w)  y = Add(product, b)"),
    "rows": ("N,32", "product = MatMul(x, w)  y = Add(product, b)"),
    "fixed rows": ("4,32", "product = MatMul(x, w)  y = Add(product, b)"),
    "gemm": ("N,32", "y = Gemm<transB=1>(x, w, b)"),
    "gemm without a bias": ("N,32", "y = Gemm(x, w)"),
    "two readers": ("N,6,32", "left = MatMul(x, w)  right = MatMul(x, v)  y = Add(left, right)"),
}


def layer(form, opset=17):
    dims, body = FORMS[form]
    w, v, b = graphs.normal(32, 32), graphs.normal(32, 32, seed=1), graphs.normal(32, scale=3)
    text = f"g (float[{dims}] x) => (float[{dims}] y) {{ {body} }}"
    proto = graphs.model(text, opset, w=w, v=v, b=b)
    return proto, graphs.normal(40, *map(int, dims.split(",")[1:]), seed=3)


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("form", FORMS)
def test_a_row_is_the_same_beside_any_other(tmp_path, form, opset):
    proto, x = layer(form, opset)
    model = Calibrated(tmp_path, proto, {"x": x})
    variant, folder = model.variant(CPU, precision="int8", activations="dynamic")
    assert variant.precision_share == {"int8": 1}

    def run(batch):
        return graphs.run(folder / "model.onnx", {"x": batch})["y"]

    usual = run(x[:4])
    for value in (np.nan, np.inf, -np.inf, 1e6):
        for row in range(4):
            batch, others = x[:4].copy(), np.arange(4) != row
            batch[row] = value
            found = run(batch)
            np.testing.assert_array_equal(found[others], usual[others])
            assert np.isfinite(found[row]).all() == np.isfinite(value)


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_any_size_are_accurate(tmp_path, form):
    proto, x = layer(form)
    model = Calibrated(tmp_path, proto, {"x": x})
    folder = model.variant(CPU, precision="int8", activations="dynamic")[1]
    feed = {"x": (x[:4].T * np.float32([0, 1e-4, 1, 1e4])).T.copy()}
    found, expected = (graphs.run(g, feed)["y"] for g in (folder / "model.onnx", proto))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 0.03 * np.linalg.norm(theirs)


@pytest.mark.parametrize("penalty", [-np.inf, -1e4])
def test_a_release_is_right_beside_an_empty_row(tmp_path, penalty):
    proto, feed = encoder(mask="filled", penalty=penalty), texts(4, 24)
    settings = (
        "release.interface=plain",
        "precision=int8",
        "space.knobs.activations=dynamic",
        "space.knobs.smoothing=0.75",
        "gate.checks={relative: {limit: 0.3}}",
    )
    built = Project(tmp_path, proto, texts(80, 24), settings).build()
    assert built.manifest["route"].items() >= {("activations", "dynamic"), ("smoothing", "0.75")}
    feed["attention_mask"][-1] = 0
    with planforge.load(built.release) as engine:
        found = engine.run(feed)["y"]
    np.testing.assert_allclose(found, graphs.run(proto, feed)["y"], atol=0.1)
    assert (np.isnan(found[-1]) == np.isinf(penalty)).all()


@pytest.mark.parametrize(
    ("spread", "after_failure", "is_dynamic"),
    [(1, False, False), (1, True, True), (100, False, True)],
)
def test_dynamic_scales_are_chosen_after_a_failure_or_if_far_better(
    tmp_path, spread, after_failure, is_dynamic
):
    proto, x = layer("two readers")
    x[1::4] *= spread
    model = Calibrated(tmp_path, proto, {"x": x})
    with simulator(model.rewriter(CPU), model.export.graph, "int8") as simulation:
        knobs = group_errors.best_knobs(
            simulation, model.samples, "int8", ("attention",), after_failure=after_failure
        )
    assert (knobs.get("activations") == "dynamic") == is_dynamic


def test_they_can_be_asked_for_in_a_model_without_attention(tmp_path):
    proto = layer("rows")[0]
    asked = {"activations": "dynamic", "smoothing": "0.5"}
    settings = ["precision=int8", *(f"space.knobs.{n}={value}" for n, value in asked.items())]
    settings.append("gate.checks={relative: {limit: 0.1}}")
    built = Project(tmp_path, proto, {"x": graphs.normal(200, 32)}, settings).build()
    assert built.manifest["route"].items() >= asked.items()


def test_a_calibration_that_they_make_needless_is_named(tmp_path, capsys):
    settings = ["precision=int8", "gate.checks={relative: {limit: 0.3}}"]
    settings += ["space.knobs.activations=dynamic", "space.knobs.calibration=percentile"]
    Project(tmp_path, encoder(), texts(80, 24), settings).build()
    assert "calibration is not used: it needs activations=static" in capsys.readouterr().out
