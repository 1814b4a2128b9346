"""How far one sample's output is from its reference. All take finite float64 arrays."""

import numpy as np

from planforge.io.frames import Array


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def l0(actual: Array, expected: Array, atol: float = 1e-5, rtol: float = 1e-5) -> float:
    """The share of elements outside the tolerance."""
    close = np.abs(actual - expected) <= atol + rtol * np.abs(expected)
    return float(np.mean(~close)) if close.size else 0.0


def l1(actual: Array, expected: Array) -> float:
    return float(np.mean(np.abs(actual - expected))) if actual.size else 0.0


def l2(actual: Array, expected: Array) -> float:
    """The mean squared error, without a root, as trtexec defines it."""
    return rms(actual - expected) ** 2


def linf(actual: Array, expected: Array) -> float:
    return float(np.abs(actual - expected).max(initial=0))


def cosine(actual: Array, expected: Array) -> float:
    """One minus the cosine similarity. Two zero tensors agree; one alone does not."""
    norms = float(np.linalg.norm(actual) * np.linalg.norm(expected))
    if not norms:
        return float(actual.any() or expected.any())
    return max(1 - float(np.vdot(actual, expected)) / norms, 0.0)


def relative_error(actual: Array, expected: Array) -> float:
    return rms(actual - expected) / max(rms(expected), 1e-12)
