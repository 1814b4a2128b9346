"""A gate's verdict on outputs that are given outright."""

import numpy as np

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Row, Sample
from planforge.shapes.signature import Signature, TensorSpec


def judge(
    actual,
    expected,
    checks=None,
    feed=None,
    layout=None,
    labels=None,
    groups=None,
    strict=False,
    precision="int8",
):
    expected = {name: np.asarray(a) for name, a in expected.items()}
    outputs = tuple(TensorSpec(name, a.dtype.name, a.shape) for name, a in expected.items())
    count = len(next(iter(expected.values())))
    labels, groups = (
        [None] * count if c is None else np.asarray(c).tolist() for c in (labels, groups)
    )
    rows = tuple(Row(f"sample {i}", labels[i], groups[i]) for i in range(count))
    batch = Sample(feed or {"x": np.arange(count)[:, None]}, rows, expected=expected)
    gate = Gate.of(GateSettings(checks or {}, strict), Signature((), outputs), layout or Layout())
    scores = gate.measure([batch], lambda _: {name: np.asarray(a) for name, a in actual.items()})
    return gate.judge(scores, "acceptance", precision)


def failed(results):
    """The names of the checks that failed."""
    return {result.check for result in results if not result.passed}
