"""One unit of data, and the checks that it passes whatever file it came from."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Signature, TensorSpec


@dataclass(frozen=True)
class Row:
    origin: str  # the file and the place in it, for messages
    label: Any = None
    group: str | None = None


@dataclass(frozen=True)
class Sample:
    """A whole input for the model: one row that can be batched with others, or a ready batch."""

    feed: Arrays
    rows: tuple[Row, ...]  # a batch may have further rows that only fill it
    batched: tuple[str, ...] = ()  # the inputs along whose first axis it can be stacked
    expected: Arrays = field(default_factory=dict)
    pad_values: dict[str, int] = field(default_factory=dict)  # 0 unless named here
    array_names: tuple[str, ...] = ()  # all that its file holds, inputs or not

    @property
    def origin(self) -> str:
        return self.rows[0].origin


def has_batch_axis(spec: TensorSpec) -> bool:
    return bool(spec.dims) and not spec.is_shape_tensor


def checked(sample: Sample, signature: Signature) -> Sample:
    """`sample` in the model's types, or an error that names it."""
    try:
        signature.check_names(sample.feed)
        feed = {spec.name: _typed(spec, sample.feed[spec.name]) for spec in signature.inputs}
        # A model with a fixed batch size gets its batches later.
        free = (
            replace(s, shape=(1, *s.dims[1:])) if s.name in sample.batched else s
            for s in signature.inputs
        )
        replace(signature, inputs=tuple(free)).sizes(feed)
    except PlanforgeError as error:
        raise PlanforgeError(f"{sample.origin}: {error}") from None
    return replace(sample, feed=feed)


def _typed(spec: TensorSpec, array: Array) -> Array:
    wanted = np.dtype(spec.dtype)
    if array.dtype.kind == wanted.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(wanted)  # NumPy makes float64 unless told otherwise
        if not np.isfinite(array).all():
            where = np.argwhere(~np.isfinite(array))[0].tolist()
            raise PlanforgeError(
                f"input {spec.name!r} holds NaN or infinity at {where}. Mend or remove the sample."
            )
    elif wanted.kind == "f" and array.dtype == np.uint8:
        raise PlanforgeError(
            f"input {spec.name!r} is uint8, but the model takes {wanted}. These look like raw "
            "pixels: save them as the model sees them, after scaling and normalization."
        )
    return np.asarray(spec.convert(array), order="C")
