"""Rounding weights so that their errors cancel on real inputs, as in GPTQ.

Neighbouring pixels and channels move together, so plain rounding errors add up. Here each one is
made up for by the weights that are not yet rounded, guided by the inputs' second moments.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from planforge.io.frames import Array
from planforge.precision.quantization.sites import Site

_WIDEST = 1024  # inputs to one result; the moments grow with its square
_POSITIONS = 200  # of a convolution's kernel, taken from each sample
_DAMPING = 0.01
_BLOCK = 64
# With fewer inputs than this many times their width, the rounding would fit them alone.
LEAST_ROWS = 4


def moments_key(site: Site) -> str | None:
    """Sites that read the same values share their moments. None if the site gets none."""
    shape, attributes = site.weights.shape, site.node.attributes
    plain = attributes.get_int("group", 1) == 1 and set(attributes.get_ints("dilations", [1])) == {
        1
    }
    if site.node.op_type == "ConvTranspose" or not plain:
        return None
    narrow = math.prod(shape) // shape[site.axis] <= _WIDEST
    return f"{site.activation.name} {shape[2:]}" if narrow else None


def inputs(site: Site, sample: Array) -> Array:
    """What the weights of one output channel are multiplied with in one sample, as rows."""
    if not site.is_conv:
        return sample.reshape(-1, sample.shape[-1])
    kernel = site.weights.shape[2:]
    padded = np.pad(sample, [(0, 0), *((size // 2, size // 2) for size in kernel)])
    windows = sliding_window_view(padded, kernel, tuple(range(1, sample.ndim)))
    stride = max(round((sample[0].size / _POSITIONS) ** (1 / len(kernel))), 1)
    taken = windows[(slice(None), *[slice(None, None, stride)] * len(kernel))]
    return np.moveaxis(taken, 0, len(kernel)).reshape(-1, site.weights[0].size)


def steps(site: Site, scale: Array, largest: int, moments: Array | None) -> Array:
    """The weights as whole multiples of each output channel's `scale`."""
    by_channel = np.moveaxis(site.weights, site.axis, -1)
    exact = by_channel.reshape(-1, len(scale)) / scale
    rounded = np.rint(exact) if moments is None else _compensated(exact, largest, moments)
    return np.moveaxis(rounded.reshape(by_channel.shape), -1, site.axis)


def _compensated(exact: Array, largest: int, moments: Array) -> Array:
    energy = np.diag(moments).astype(np.float64)
    order = np.argsort(-energy, kind="stable")  # those that matter most have the most help left
    damped = moments + np.diag(_DAMPING * energy + 1e-6 * energy.mean() + 1e-30)
    spread = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)]))
    spread = (spread / np.diag(spread)).astype(np.float32)
    result, errors = exact[order], np.zeros_like(exact)
    for start in range(0, len(exact), _BLOCK):
        block = slice(start, start + _BLOCK)
        result[block] -= spread[block, :start] @ errors[:start]
        for row in range(*block.indices(len(exact))):
            wanted = result[row] - spread[row, start:row] @ errors[start:row]
            result[row] = np.clip(np.rint(wanted), -largest, largest)
            errors[row] = wanted - result[row]
    return result[np.argsort(order)]
