"""FP32, and the recipes of ONNX Runtime's own quantizer."""

from collections.abc import Iterator

from onnxruntime import quantization

from planforge.backends.protocol import ONNX_FILE
from planforge.io import folders
from planforge.io.frames import Arrays

from .race import Contender, Race

_SEVEN_BITS = {"per_channel": True, "reduce_range": True}
_UNSIGNED = {"activation_type": quantization.QuantType.QUInt8}
RECIPES = {
    "`quantize_dynamic`": {},
    "`quantize_dynamic`, per channel": _SEVEN_BITS,
    "`quantize_static`": {},
    "`quantize_static`, per channel": _SEVEN_BITS | _UNSIGNED,
}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[Arrays]) -> None:
        self._feeds = feeds

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def rivals(race: Race) -> dict[str, Contender]:
    export = race.workspace.export("main")
    found = {"FP32": race.in_worker(export.graph, {})}
    # A convolution fuses only if what follows it is quantized too. Attention is better left alone.
    convolves = "conv" in export.facts().traits and "attention" not in export.facts().traits
    chosen = ["MatMul", "Gemm", *["Conv", "Add", "Relu", "MaxPool"] * convolves]
    for number, (name, options) in enumerate(RECIPES.items()):
        folder = race.scratch / f"recipe-{number}"
        if not folder.exists():
            with folders.atomic(folder) as partial:
                files = (export.graph / ONNX_FILE, partial / ONNX_FILE)
                if "dynamic" in name:
                    quantization.quantize_dynamic(*files, **options)
                else:
                    reader = _Reader(batch.feed for batch in race.batches("calibration"))
                    ops = chosen if options else None
                    quantization.quantize_static(
                        *files, reader, op_types_to_quantize=ops, **options
                    )
        found[name] = race.in_worker(folder, {})
    return found
