"""TensorRT's builder settings, as knobs."""

from collections.abc import Mapping
from dataclasses import replace

from planforge.backends import rewrite_knobs
from planforge.backends.cuda.gpu_session import CUDA_GRAPH, TF32
from planforge.backends.tensorrt.library import Library
from planforge.routes import trtexec
from planforge.routes.knob import ON_OFF, Knob

# The libraries are off, as they are from TensorRT 10 on.
TACTIC_SOURCES = {
    "edge_mask_convolutions": "on",
    "jit_convolutions": "on",
    "cublas": "off",
    "cublas_lt": "off",
    "cudnn": "off",
}


def _builder(name: str, values: str, text: str) -> Knob:
    """The first of `values` is the default."""
    return Knob(name, "builder", values.split()[0], tuple(values.split()), text)


KNOBS = (
    *rewrite_knobs.FOR_TENSORRT,
    CUDA_GRAPH,
    TF32,
    Knob("optimization_level", "builder", "3", tuple("012345"), "How hard the builder searches."),
    Knob("workspace_mb", "builder", "all", (), "The most scratch memory that a layer may use."),
    Knob("aux_streams", "builder", "auto", (), "The most extra streams for parallel layers."),
    _builder("tiling", "none fast moderate full", "How hard the builder searches for L2 tiling."),
    _builder("sparsity", "off on", "Use sparse kernels for weights with a 2:4 pattern."),
    *(
        Knob(
            name,
            "builder",
            default,
            ON_OFF,
            "A source of tactics.",
            needs=("conv",) if name.endswith("convolutions") else (),
        )
        for name, default in TACTIC_SOURCES.items()
    ),
    _builder("refittable", "off on", "Let new weights be put into the plan."),
    _builder("strip_weights", "off on", "Leave the weights out of the plan, in an ONNX file."),
    _builder("profiling_verbosity", "layer_names_only none detailed", "What the plan records."),
    _builder("version_compatible", "off on", "Let later TensorRT versions load the plan."),
    _builder(
        "hardware_compatibility",
        "none ampere_plus same_compute_capability",
        "Let other GPUs load the plan.",
    ),
)
RTX_KNOBS = (
    _builder(
        "compute_capability",
        "portable current 75 80 86 89 120 121",
        "The GPUs that the plan is for. `portable` is TensorRT-RTX's default set.",
    ),
    Knob(
        "specialization",
        "runtime",
        "eager",  # not the library's `lazy`, under which latency drifts while kernels compile
        ("eager", "lazy", "none"),
        "When kernels are compiled for each new input shape.",
    ),
)
_NOT_ON_RTX = ("version_compatible", "hardware_compatibility")


def live_knobs(library: Library) -> tuple[Knob, ...]:
    trt = library.trt
    missing = {name for name in TACTIC_SOURCES if not hasattr(trt.TacticSource, name.upper())}
    if not hasattr(trt, "TilingOptimizationLevel"):
        missing.add("tiling")
    if not hasattr(trt.BuilderFlag, "STRIP_PLAN"):
        missing.add("strip_weights")
    if library.is_rtx:
        missing.update(_NOT_ON_RTX)
    knobs = []
    for knob in (*KNOBS, *(RTX_KNOBS if library.is_rtx else ())):
        if knob.name in missing:
            knobs.append(replace(knob, unavailable=f"{library.name} {trt.__version__} lacks it"))
        elif knob.name == "hardware_compatibility":
            known = (v for v in knob.values if hasattr(trt.HardwareCompatibilityLevel, v.upper()))
            knobs.append(replace(knob, values=tuple(known)))
        else:
            knobs.append(knob)
    return tuple(knobs)


def build_route(knobs: Mapping[str, str]) -> str:
    """The compiler's knobs are those whose names start with a dash."""
    return trtexec.spell({name: value for name, value in knobs.items() if name.startswith("-")})
