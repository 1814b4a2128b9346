"""OpenVINO at its defaults, and with NNCF's INT8."""

import os
from typing import Any

from planforge.io.frames import Arrays

from .race import Contender, Race, Rivals, in_this_process


def rivals(race: Race) -> Rivals:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # else each reports its import
    import nncf
    import openvino

    core = openvino.Core()
    attends = "attention" in race.workspace.export("main").facts().traits
    feeds = [batch.feed for batch in race.batches("calibration")]
    quantized = nncf.quantize(
        core.read_model(race.model),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
    )
    models = {"OpenVINO": core.read_model(race.model), "OpenVINO, NNCF": quantized}
    # As many threads as ONNX Runtime has, whether or not they share a core.
    threads = {
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    return {
        name: [_contender(core.compile_model(model, "CPU", threads))]
        for name, model in models.items()
    }


def _contender(compiled: Any) -> Contender:
    request = compiled.create_infer_request()

    def run(feed: Arrays) -> Arrays:
        return {port.any_name: array for port, array in request.infer(feed, True).items()}

    return in_this_process(run, lambda feed: lambda: run(feed))
