"""What is served. All that is particular to a workload is config."""

from dataclasses import replace

from benchmarks.waiting.workloads import WORKLOADS as TIMED

_SERVING = ("tune=serving", "tune.limits.p99_ms=20")
_FROM_HOST = ("tune.objective.inputs=host", "release.interface=loader")
# A build at this batch size takes minutes, so the search ends with the first engine that passes.
_FIRST_INT8 = ("space.knobs.precision=int8", "tune.budget.seconds=1")
_LEAN = ("space.backends.tensorrt.placement=pooled", "space.backends.tensorrt.shortcuts=merged")
# The largest power of two at which two streams, at 75,000 images a second, keep the limit.
_RESNET = replace(TIMED["resnet50-b32"], batch=512)

WORKLOADS = {
    "resnet50": replace(_RESNET, goal=(*_SERVING, *_FIRST_INT8, *_LEAN)),
    "resnet50-host": replace(_RESNET, goal=(*_SERVING, *_FIRST_INT8, *_LEAN, *_FROM_HOST)),
    "reranker": replace(TIMED["reranker"], batch=(1, 128, 128), goal=(*_SERVING, *_FROM_HOST)),
}
