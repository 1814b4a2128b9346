"""A text that the model turns into NaN spoils no other text of its packed row."""

import numpy as np
import pytest

import planforge
from planforge.backends.onnxruntime.cpu_provider import CpuSession
from planforge.backends.packer import Packer
from planforge.graph import files
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.rewrites.packing.packed_region import Declined
from planforge.shapes.packing import PROBE
from support import encoders, graphs, runtimes
from support.encoders import encoder, texts
from support.projects import Project
from support.variants import CPU, CUDA, Calibrated, exported

FORCED = "space.knobs.pack_tokens=on"
# Each text is scaled by a number of its own, which is NaN if all its ids are -1.
_SCALED = """above = Greater(input_ids, minus)  flags = Cast<to=1>(above)
    counted_flags = Mul(flags, real)  some = ReduceMax<axes=[1]>(counted_flags)
    share = Div(some, some)  factor = Unsqueeze(share, at2)  h0 = Mul(words, factor)"""
_HIDDEN = "is_low = Less(scores, zero)  y = Where(is_low, scores, zero)"
HIDING = {"head": f"picked = Gather<axis=1>(h2, nil)  scores = MatMul(picked, w_head)  {_HIDDEN}"}
MODELS = {
    "a head that shows it": {},
    "a head that hides it": HIDING,
    "each token hides it": {"head": f"scores = MatMul(h2, w_head)  {_HIDDEN}", "has_tokens": True},
    "hidden before the pick": {
        "head": f"scores = MatMul(h2, w_head)  {_HIDDEN.replace('y =', 'all =')}"
        "  y = Gather<axis=1>(all, nil)"
    },
    "each layer hides it": {"between": "bad# = IsNaN(norm#)  next# = Where(bad#, zero, norm#)"},
}


@pytest.fixture(autouse=True)
def scaled_texts(monkeypatch):
    monkeypatch.setitem(encoders.POSITIONS, "scaled", _SCALED)


def assert_others_are_right(run, proto, tolerance=2e-5):
    """Returns the output of each spoilt text."""
    of_spoilt = []
    for spoilt, side in ((0, "right"), (2, "left"), (4, "right")):
        feed, others = texts(5, 24, side=side, shortest=2), np.arange(5) != spoilt
        feed["input_ids"][spoilt] = -1
        found, expected = run(feed), graphs.run(proto, feed)["y"]
        assert list(found) == ["y"]
        kept = {"attention_mask": feed["attention_mask"][others]}
        encoders.assert_close(found["y"][others], expected[others], kept, tolerance)
        of_spoilt.append(found["y"][spoilt])
    return of_spoilt


@pytest.mark.parametrize("kind", MODELS)
def test_a_release_keeps_the_other_texts_right(tmp_path, monkeypatch, kind):
    proto = encoder("scaled", **MODELS[kind])
    project = Project(tmp_path, proto, texts(80, 24), [FORCED]).build()

    def on_device(self, profile, feed, to_host):
        """As a GPU's session, it returns nothing readable but what it is asked for."""
        outputs = self._run(profile, feed)
        return {n: a if n in to_host else {"on the GPU": a} for n, a in outputs.items()}

    def downloaded(feed):
        return {n: a["on the GPU"] for n, a in engine.run(feed, on_device=True).items()}

    monkeypatch.setattr(CpuSession, "_run_on_device", on_device)
    with planforge.load(project.release) as engine:
        assert_others_are_right(engine.run, proto)
        assert_others_are_right(downloaded, proto)


_LATER_TOKENS = """place = Range(nil, length, unit)  later = Greater(place, nil)
    wide_later = Unsqueeze(later, at1)  y = Where(wide_later, h2, zero)"""


@pytest.mark.parametrize("head", ["first", "tokens", _LATER_TOKENS], ids=range(3))
def test_the_spoilt_text_itself_comes_out_as_nan(tmp_path, head):
    proto = encoder("scaled", head=head, has_tokens=head != "first")
    project = Project(tmp_path, proto, texts(80, 24), [FORCED]).build()
    with planforge.load(project.release) as engine:
        for spoilt in assert_others_are_right(engine.run, proto):
            assert np.isnan(spoilt).any()


def test_it_spoils_no_other_under_dynamic_scales(tmp_path):
    proto = encoder("scaled", head="tokens")
    knobs = [f"space.knobs.{knob}" for knob in ("precision=int8", "activations=dynamic")]
    overrides = [FORCED, "precision=int8", *knobs, "+gate.checks.relative.limit=0.3"]
    project = Project(tmp_path, proto, texts(80, 24), overrides).build()
    assert project.manifest["route"]["activations"] == "dynamic"
    with planforge.load(project.release) as engine:
        assert_others_are_right(engine.run, proto, tolerance=0.1)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    runtimes.require("ort_cuda")
    proto = encoder("scaled", **HIDING)
    knobs = ("precision=fp16", "cuda_graph=on", "one_token=on", "fused_attention=packed")
    overrides = ["backend=ort_cuda", "precision=fp16", FORCED]
    overrides += [f"space.knobs.{knob}" for knob in knobs]
    project = Project(tmp_path, proto, texts(80, 24), overrides).build()
    with planforge.load(project.release) as engine:
        assert_others_are_right(engine.run, proto, tolerance=0.02)


@pytest.mark.parametrize(
    ("dialect", "knobs"),
    [
        (CPU, {"one_token": "on", "fused_attention": "on"}),
        (CPU, {"precision": "int8"}),
        (CUDA, {"precision": "fp16", "one_token": "on", "lean_shapes": "on"}),
    ],
)
def test_the_probe_outlives_other_rewrites(tmp_path, dialect, knobs):
    model = Calibrated(tmp_path, encoder("scaled", **HIDING), texts(20, 20))
    packer = Packer(PackTokens().examine(files.load(model.export.graph)).packing, False)
    graph = model.variant(dialect, pack_tokens="on", **knobs)[1] / "model.onnx"

    def probe(feed):
        return graphs.run(graph, feed | packer.pack(feed["attention_mask"], 20))[PROBE.name]

    feed = texts(6, 20)
    assert probe(feed).dtype == np.float32 and np.isfinite(probe(feed)).all()
    feed["input_ids"][2] = -1
    assert np.isnan(probe(feed)).any()


def _spoilt_inside(monkeypatch, operand, after_softmax="Identity(raw#)", **settings):
    """An encoder whose last keys or values are NaN in one channel, at a token whose id is -1."""
    spoil = f"""above = Greater(input_ids, minus)  valid = Cast<to=1>(above)
        share = Div(valid, valid)  tall = Unsqueeze(share, at2)
        channel = Constant<value_int={encoders.WIDTH - 3}>()  all = Squeeze(width)
        channels = Range(nil, all, unit)  chosen = Equal(channels, channel)
        factor = Where(chosen, tall, one)
        {operand}s_1 = Mul({operand}b_1, factor)  {operand}c_1 = Reshape({operand}s_1, by_head)"""
    plain = encoders._layer

    def layer(index, *rest):
        text = plain(index, *rest).replace(f"{operand}c_1 = Reshape({operand}b_1, by_head)", spoil)
        softmax = f"raw# = Softmax(masked#)  nan# = IsNaN(raw#)  weights# = {after_softmax}"
        return text.replace(
            f"weights_{index} = Softmax(masked_{index})", softmax.replace("#", f"_{index}")
        )

    monkeypatch.setattr(encoders, "_layer", layer)
    return encoder(**settings)


_GUARD = "Where(nan#, zero, raw#)"
_CLAMPED = {"after_softmax": "Clip(raw#, zero, one)"}
_TWICE_PROJECTED = {
    "head": "high = MatMul(joined_1, w_head)  y = MatMul(high, w_head)",
    "has_tokens": True,
}
_UNPROJECTED = {"head": "y = Identity(joined_1)", "has_tokens": True}


@pytest.mark.parametrize(
    ("operand", "settings", "knobs"),
    [
        ("k", {"after_softmax": _GUARD}, {}),
        ("k", {"after_softmax": _GUARD, "mask": "window", "penalty": -np.inf, "head": "mean"}, {}),
        ("k", {"after_softmax": "Where(nan#, quarter, raw#)"}, {}),
        ("v", _UNPROJECTED, {}),
        ("k", {}, {"precision": "int8", "activations": "static"}),
        ("v", {}, {"precision": "int8", "activations": "static", "one_token": "on"}),
        ("v", {}, {"precision": "int8", "activations": "dynamic"}),
        ("v", _TWICE_PROJECTED, {"precision": "int8", "pins": {"fp32": ["high_node"]}}),
        ("k", _CLAMPED, {}),
        ("v", _CLAMPED, {}),
        ("v", _CLAMPED, {"precision": "int8", "activations": "static"}),
        ("v", _CLAMPED, {"precision": "int8", "activations": "dynamic"}),
    ],
    ids=[
        *("guard", "guard and -inf", "another guard", "no projection", "int8 keys", "int8 values"),
        *("dynamic", "float projection", "clamp and keys", "clamp and values"),
        *("clamp and int8", "clamp and dynamic"),
    ],
)
def test_a_nan_that_arises_in_attention_is_seen(tmp_path, monkeypatch, operand, settings, knobs):
    model = Calibrated(tmp_path, _spoilt_inside(monkeypatch, operand, **settings), texts(20, 20))
    packer = Packer(PackTokens().examine(files.load(model.export.graph)).packing, False)
    graph = model.variant(CPU, pack_tokens="on", **knobs)[1] / "model.onnx"
    feed = texts(6, 20, shortest=3)
    feed |= packer.pack(feed["attention_mask"], 20)
    assert np.isfinite(graphs.run(graph, feed)[PROBE.name]).all()
    feed["input_ids"][2, 2] = -1
    assert np.isnan(graphs.run(graph, feed)[PROBE.name]).any()


def test_a_model_that_uses_the_probes_name_is_declined(tmp_path):
    head = f"{PROBE.name} = Gather<axis=1>(h2, nil)  y = Tanh({PROBE.name})"
    with pytest.raises(Declined, match=f"a tensor called {PROBE.name}"):
        PackTokens().examine(files.load(exported(tmp_path, encoder(head=head)).graph))
