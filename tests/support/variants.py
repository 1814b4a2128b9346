"""A model taken through export, prepare and calibrate, without a project around it."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

from planforge.backends.protocol import Dialect
from planforge.backends.registry import BACKENDS
from planforge.data.prepare import prepare
from planforge.data.sets.sample_set import SampleSet
from planforge.data.settings import DataSettings
from planforge.graph.metadata import Export
from planforge.losses import relative_error
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.observing import observe
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from planforge.variants.writer import VariantWriter
from support import graphs

TYPED = Dialect(23, ("fp32", "fp16", "bf16", "int8", "fp8", "int4"), compiles=True, on_gpu=True)
WEAKLY_TYPED = Dialect(17, ("fp32", "fp16", "int8"), compiles=True, on_gpu=True)
CUDA = replace(BACKENDS["ort_cuda"].dialect, precisions=("fp32", "fp16"))
CPU = BACKENDS["ort_cpu"].dialect


def exported(folder, proto, **settings):
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "source.onnx")
    destination = Export(folder / "export")
    export(ModelSettings(path=str(folder / "source.onnx"), **settings), Path, destination)
    return destination


class Calibrated:
    def __init__(self, folder, proto, data):
        self.folder = folder
        self._count = itertools.count()
        np.savez(folder / "data.npz", **data)
        self.export = exported(folder, proto)
        self.facts = self.export.facts()
        (folder / "samples").mkdir()
        prepare(DataSettings(path=str(folder / "data.npz")), Path, self.export, folder / "samples")
        self.samples = SampleSet(folder / "samples" / "calibration")
        self.layout = self.samples.facts().layout
        self.statistics = observe(self.export.graph, self.samples.samples, self.layout, True)

    def rewriter(self, dialect=TYPED, pins=None):
        return Rewriter(self.statistics, dialect, pins or {})

    def variant(self, dialect=TYPED, pins=None, fixed_dims=None, **knobs):
        """The variant's description and its folder."""
        folder = self.folder / f"variant{next(self._count)}"
        writer = VariantWriter(self.export, self.rewriter(dialect, pins), {}, fixed_dims or {})
        variant = writer(knobs, folder)
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        return variant, folder


def run_exactly(folder, feed):
    """Rounds after every node, as a GPU does. ONNX Runtime on a CPU would hide an overflow."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(folder / "model.onnx")).run(None, feed)


def fused_ops(folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "fused.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(folder / "fused.onnx").graph.node]


def error_of(folder, model, feed):
    [actual], [expected] = (
        graphs.run(folder / "model.onnx", feed).values(),
        graphs.run(model, feed).values(),
    )
    return relative_error(actual, expected)
