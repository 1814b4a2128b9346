"""`verify --run`: whether the engine computes here what it computed when it was validated."""

import math
from pathlib import Path

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array
from planforge.runtime import recorded_sample
from planforge.runtime.engine import load

# Another device may pick other kernels, and coarse numbers magnify their differences.
_LIMIT, _COARSE_LIMIT = 0.01, 0.05
_FINE = {"fp32", "tf32", "fp16"}


def self_test(folder: Path, key: Path | None, device: int) -> float:
    """The largest relative error of any output, once all are found to be within the limit."""
    with load(folder, key=key, device=device) as engine:
        feed, expected = recorded_sample.read(folder)
        if not (feed or expected):
            raise PlanforgeError(
                f"{folder} is intact and loads, but holds no input to run: its engine could not "
                "run a synthetic one. Run an input of your own through `planforge.load`."
            )
        outputs = engine.run(feed)
        limit = _LIMIT if set(engine.manifest["precision_share"]) <= _FINE else _COARSE_LIMIT
    errors = {name: _error(outputs[name], array) for name, array in expected.items()}
    for name, error in errors.items():
        if not error <= limit:
            raise PlanforgeError(
                f"output {name!r} differs from the one recorded at validation by {error:.3g}, and "
                f"the limit is {limit:g}. Do not use the release here: build it on this platform."
            )
    return max(errors.values(), default=0.0)  # an output with noise is not recorded


def _error(actual: Array, expected: Array) -> float:
    if np.array_equal(actual, expected):
        return 0.0
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite]):
        return math.inf
    wanted = expected[finite].astype(np.float64)
    return float(np.linalg.norm(actual[finite] - wanted)) / max(
        float(np.linalg.norm(wanted)), 1e-12
    )
