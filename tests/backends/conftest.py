import contextlib
import itertools
from dataclasses import replace

import onnx
import onnx_ir as ir
import pytest

from planforge.backends.protocol import BuildRequest, EngineSpec
from planforge.graph import files, interface
from planforge.project.trial_graphs import request_for
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.shapes.settings import DimRange, ProfileSettings, resolve_profiles
from planforge.workers.client import Worker
from support import encoders, runtimes
from support.variants import Calibrated

BATCHES = {"main": ProfileSettings(dims={"N": DimRange(1, 4, 8)})}


@pytest.fixture(scope="session")
def workers():
    """One for each backend, because TensorRT's builder takes seconds to start."""
    with contextlib.ExitStack() as stack:
        names = ("ort_cpu", "ort_cuda", "tensorrt", "tensorrt_rtx")
        yield {n: stack.enter_context(Worker(n, runtimes.python_for(n), 300)) for n in names}


class Bench:
    def __init__(self, backend, worker, folder):
        self.backend, self.worker, self.folder = backend, worker, folder
        self._count = itertools.count()

    def build(self, model, profiles=BATCHES, knobs=(), variant=None, plugins=(), **request):
        """`model` is a proto, or the folder of a `variant`."""
        runtimes.require(self.backend, to_run=False)
        engine, graph = self.folder / f"engine{next(self._count)}", model
        engine.mkdir()
        if variant is None:
            graph = engine.with_suffix(".graph")
            graph.mkdir()
            onnx.save(model, graph / "model.onnx")
            request["node_names"] = tuple(node.name for node in model.graph.node)
        else:
            request |= {"precisions": variant.reduced_precisions, "keep_fp32": variant.keep_fp32}
        signature = interface.signature(ir.load(graph / "model.onnx"))
        profiles = resolve_profiles(profiles, signature)
        spec = EngineSpec(str(engine), signature, profiles, dict(knobs), plugins=plugins)
        self.worker.build(BuildRequest(str(graph), spec, **request))
        return spec

    def build_packed(self, proto, precision):
        """The spec has the model's own inputs, as the loader's does."""
        dialect = runtimes.require(self.backend, to_run=False).dialect
        model = Calibrated(self.folder, proto, encoders.texts(40, 20))
        packing = PackTokens(dialect=dialect).examine(files.load(model.export.graph)).packing
        rewrites = ("pack_tokens", "lean_shapes", "plain_attention", "lean_masks", "one_token")
        knobs = dict.fromkeys(rewrites, "on")
        variant, graph = model.variant(dialect, precision=precision, blocks="whole", **knobs)
        signature, engine = model.facts.signature, self.folder / "packed"
        engine.mkdir()
        profiles = resolve_profiles(encoders.PROFILES, signature)
        spec = EngineSpec(str(engine), signature, profiles, knobs, packing=packing)
        self.worker.build(request_for(graph, variant, spec.as_built()))
        return spec

    def load(self, spec, **changes):
        runtimes.require(self.backend)
        return self.worker.load(replace(spec, **changes))


@pytest.fixture
def bench(backend, workers, tmp_path):
    return Bench(backend, workers[backend], tmp_path)
