"""Writes ModelOpt's INT8 beside the exports, ahead of a run. It needs no GPU.

Run it in an environment of its own, with `nvidia-modelopt[onnx]`, which pins other versions.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from benchmarks.waiting.exports import exported
from benchmarks.waiting.workloads import WORKLOADS

from planforge.backends.protocol import ONNX_FILE
from planforge.config.compose import assign
from planforge.config.overrides import parse_overrides
from planforge.data.batches.layout import Layout
from planforge.data.formats.readers import Reader
from planforge.data.sets import split
from planforge.data.settings import DataSettings
from planforge.graph import files, interface, opset
from planforge.io import records
from planforge.io.frames import Array

RACED, FILE = ("resnet50-b32", "vit-b32"), "modelopt.onnx"
_BATCH = 2  # it keeps every activation of a batch


def _calibration_images(name: str, model: Path, data: Path, scratch: Path) -> Array:
    """The ones that the workload's project calibrates on."""
    workload = WORKLOADS[name]
    given: dict[str, Any] = {"path": str(workload.samples(data, scratch))}
    for (_, *keys), value in parse_overrides(workload.image).values:
        assign(given, tuple(keys), value)
    settings, signature = records.parse(DataSettings, given), interface.signature(files.load(model))
    samples = list(Reader(settings, Path, signature).read(settings.path))
    keys = [split.keys(sample, Layout()) for sample in samples]
    sets = split.assign(keys, [1] * len(keys), settings.seed, settings.calibration_samples)
    return np.concatenate([samples[index].feed["pixel_values"] for index in sets["calibration"]])


def write(name: str, data: Path, models: Path) -> Path:
    """At ModelOpt's defaults, but for FP32 around Q/DQ and opset 17, which TensorRT 8.6 needs."""
    from modelopt.onnx.quantization import quantize

    model = exported(WORKLOADS[name].model, models) / ONNX_FILE
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        images = _calibration_images(name, model, data, scratch)
        quantize(
            str(shutil.copy(model, scratch)),  # ModelOpt saves over the file that it is given
            calibration_data=images,
            calibration_shapes=f"pixel_values:{'x'.join(map(str, (_BATCH, *images.shape[1:])))}",
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            output_path=str(scratch / FILE),
        )
        converted = opset.convert(files.load(scratch / FILE), 11, 17)
        ir.save(converted, model.with_name(FILE))
    return model.with_name(FILE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=RACED, default=RACED)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    options = parser.parse_args()
    for chosen in options.workload:
        print(write(chosen, options.data.resolve(), options.models.resolve()))
