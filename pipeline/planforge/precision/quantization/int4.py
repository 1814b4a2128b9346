"""Block-wise INT4 weights for matrix products. Activations stay float."""

import numpy as np
import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.precision.quantization import scales
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import Site

_BLOCKS = (128, 64)  # the sizes that TensorRT has kernels for


def _block(site: Site) -> int | None:
    return next((size for size in _BLOCKS if site.weights.shape[1 - site.axis] % size == 0), None)


def suits(site: Site, dialect: Dialect) -> bool:
    return not site.is_conv and _block(site) is not None


def quantize(request: Request) -> None:
    editor, for_fp16 = request.editor, request.for_fp16
    for site in request.sites:
        size, rows = _block(site), site.weights if site.axis else site.weights.T
        assert size
        blocks = rows.reshape(-1, size, rows.shape[1])
        # The steps run from -8 to 7, so the two signs have different room.
        scale = scales.scale(np.maximum(blocks.max(1) / 7.5, blocks.min(1) / -8.5), 1, for_fp16)
        steps = np.clip(np.rint(blocks / scale[:, None]), -8, 7).reshape(rows.shape)
        if not site.axis:
            steps, scale = steps.T, scale.T
        packed = np.ascontiguousarray(steps, np.int8).astype(ir.DataType.INT4.numpy())
        restored = editor.before(
            site.node,
            "DequantizeLinear",
            editor.constant(f"{site.weight.name}/steps", packed, site.node),
            editor.constant(f"{site.weight.name}/scale", np.ascontiguousarray(scale), site.node),
            dtype=ir.DataType.FLOAT,
            shape=site.weight.shape,
            axis=1 - site.axis,
            block_size=size,
        )
        site.node.replace_input_with(1, restored)
