"""FP32, and the recipes of ONNX Runtime's own quantizer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnx
import transformers
from benchmarks.waiting.exports import MODELS
from benchmarks.waiting.workloads import WORKLOADS
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from planforge.backends.protocol import ONNX_FILE
from planforge.io import folders
from planforge.io.frames import Arrays

from .race import Race, Rivals

_SEVEN_BITS = {"per_channel": True, "reduce_range": True}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[Arrays]) -> None:
        self._feeds = feeds

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def rivals(race: Race) -> Rivals:
    attends = "attention" in race.workspace.export("main").facts().traits

    def static(source: Path, target: Path, **options: object) -> None:
        reader = _Reader(batch.feed for batch in race.batches("calibration"))
        quantization.quantize_static(source, target, reader, **options)

    # A convolution fuses only if what follows it is quantized too. Attention is better left alone.
    chosen = ["MatMul", "Gemm", *["Conv", "Add", "Relu", "MaxPool"] * (not attends)]
    careful = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": chosen}
    recipes = {
        "`quantize_dynamic`": quantization.quantize_dynamic,
        "`quantize_dynamic`, per channel": partial(quantization.quantize_dynamic, **_SEVEN_BITS),
        "`quantize_static`": static,
        "`quantize_static`, per channel": partial(static, **_SEVEN_BITS, **careful),
    }
    if attends:
        fused = partial(_fused_then_dynamic, MODELS[WORKLOADS[race.workload].model].repo)
        recipes["`optimize_model`, `quantize_dynamic`, per channel"] = fused
    found = {"FP32": [race.in_worker(race.model.parent, {})]}
    for number, (name, write) in enumerate(recipes.items()):
        folder = race.scratch / f"recipe-{number}"
        if not folder.exists():
            with folders.atomic(folder) as unfinished:
                # The quantizer leaves files of its own beside its source.
                folders.link_file(race.model, unfinished / "source.onnx")
                write(unfinished / "source.onnx", unfinished / ONNX_FILE)
        found[name] = [race.in_worker(folder, {})]
    return found


def _fused_then_dynamic(repo: str, source: Path, target: Path) -> None:
    config, fused = transformers.AutoConfig.from_pretrained(repo), source.with_name("fused.onnx")
    sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
    optimizer.optimize_model(str(source), opt_level=0, **sizes).save_model_to_file(str(fused))
    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # the results of the fused ops
    quantization.quantize_dynamic(fused, target, extra_options=untyped, **_SEVEN_BITS)
