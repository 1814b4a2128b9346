"""FP8 in E4M3. Its steps grow with the value, so nothing is gained by clipping."""

import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import Site
from planforge.precision.quantization.symmetric import SymmetricQuantizer


def suits(site: Site, dialect: Dialect) -> bool:
    """Its convolutions need whole tiles of input channels."""
    return not site.is_conv or site.weights.shape[1 - site.axis] % 16 == 0


def quantize(request: Request) -> None:
    SymmetricQuantizer(request, ir.DataType.FLOAT8E4M3FN, 448, "max").quantize()
