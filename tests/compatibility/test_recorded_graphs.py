"""A refit needs the very graph that an earlier release was built from, names included.

Weights' values are left out, as their last digits depend on the CPU. After a change that is meant
to alter a graph, record again with PLANFORGE_TEST_RECORD=1.
"""

import json
import os
from pathlib import Path

import pytest

from planforge.graph import files
from planforge.graph.outline import Outline
from planforge.io import digests
from support import attention_graphs, graphs
from support.variants import CPU, CUDA, TYPED, WEAKLY_TYPED, Calibrated

RECORD = Path(__file__).with_name("recorded_graphs.json")
DIALECTS = {"typed": TYPED, "weakly_typed": WEAKLY_TYPED, "cpu": CPU, "cuda": CUDA}
_TEXT = attention_graphs.attention()
_GUARDED = attention_graphs.attention(
    keys=attention_graphs.TURN_MERGED_KEYS, softmax=attention_graphs.NAN_GUARD
)
_PATCHES = attention_graphs.attention(keep=attention_graphs.EVERYTHING, stride=4)
_IMAGES = {"image": graphs.normal(24, 3, 16, 16)}
_ATTENTION = ("lean_masks=on", "fused_attention=on", "lean_masks=on fused_attention=packed")
# Each model with its samples, and the rewrites that have something to do in it.
MODELS = {
    "cnn": (graphs.cnn(), _IMAGES, ("static_shapes=on",)),
    "exported_cnn": (graphs.exported_cnn(), _IMAGES, ("lean_convs=on",)),
    "transformer": (graphs.transformer(), graphs.tokens(24), ("transformer_fusions=on",)),
    "token": (
        graphs.token_classifier(),
        {"x": graphs.normal(24, 6, 64)},
        ("one_token=on", "fused_gelu=on", "gelu_approximation=on"),
    ),
    "positions": (graphs.positions(), {"x": graphs.normal(24, 12, 16)}, ("fold_invariants=on",)),
    "text": (_TEXT, attention_graphs.feed(_TEXT), _ATTENTION),
    "guarded": (_GUARDED, attention_graphs.feed(_GUARDED), _ATTENTION),
    "patches": (_PATCHES, attention_graphs.feed(_PATCHES), ("patch_matmul=on lean_masks=on",)),
}
_ONLY_ON = {
    "fused_": ("cpu", "cuda"),
    "transformer_fusions": ("cpu", "cuda"),
    "lean_convs": ("cuda",),
    "gelu_approximation": ("typed", "weakly_typed"),
}


def variants(kind, folder):
    """The name and the folder of each variant of this model."""
    proto, data, rewrites = MODELS[kind]
    model = Calibrated(folder, proto, data)
    for backend, dialect in DIALECTS.items():
        precisions = (*dialect.precisions, *dialect.on_request)
        routes = [f"precision={p}" for p in precisions if kind in ("cnn", "transformer")]
        routes += [
            f"precision={precision} {knobs}"
            for knobs in rewrites
            for precision in {"fp16", "int8"}.intersection(precisions)
            if all(backend in allowed for word, allowed in _ONLY_ON.items() if word in knobs)
        ]
        for route in routes:
            knobs = dict(pair.split("=") for pair in route.split())
            yield f"{backend} {route}", model.variant(dialect, fixed_dims={"N": 8}, **knobs)[1]


@pytest.mark.parametrize("kind", MODELS)
def test_the_graphs_are_those_recorded(tmp_path, kind):
    found = {
        name: digests.of_value(Outline.of(files.load(folder)).parts)[:16]
        for name, folder in variants(kind, tmp_path)
    }
    recorded = json.loads(RECORD.read_text())
    if os.environ.get("PLANFORGE_TEST_RECORD"):
        RECORD.write_text(json.dumps(recorded | {kind: found}, indent=1, sort_keys=True) + "\n")
        pytest.skip("recorded")
    assert found == recorded[kind]
