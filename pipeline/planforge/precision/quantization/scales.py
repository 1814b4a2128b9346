"""Scales that are finite and positive in the type that stores them."""

import numpy as np
import numpy.typing as npt

from planforge.io.frames import Array

_SMALLEST_FP16 = 2.0**-24


def scale(span: npt.ArrayLike, steps: float, for_fp16: bool) -> Array:
    """The step that covers `span`. A dead tensor or channel gets one that is merely harmless."""
    exact = np.asarray(span, np.float64) / steps
    exact = np.where(exact > 0, exact, 1 / steps)
    if not for_fp16:
        return np.maximum(exact, 1e-12).astype(np.float32)
    # Rounded up to a number that FP16 holds, so that lowering the graph leaves it unchanged.
    half = np.clip(exact, _SMALLEST_FP16, 60000).astype(np.float16)
    return np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def channel_peaks(weights: Array, axis: int) -> Array:
    others = tuple(other for other in range(weights.ndim) if other != axis)
    return np.asarray(np.abs(weights).max(others))


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along `axis`."""
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])
