"""TensorRT's builder settings, as knobs."""

from collections.abc import Mapping
from dataclasses import replace

from planforge.backends.cuda.gpu_knobs import CUDA_GRAPH, TF32
from planforge.backends.tensorrt.library import Library
from planforge.routes import trtexec
from planforge.routes.knob import THOROUGH, Knob, Offer, choice

_SOURCE = "A source of tactics."
_SOURCES = (
    choice("edge_mask_convolutions", "on off", _SOURCE, THOROUGH, needs="conv"),
    choice("jit_convolutions", "on off", _SOURCE, THOROUGH, needs="conv"),
    # The libraries are off, as they are from TensorRT 10 on.
    *(choice(name, "off on", _SOURCE) for name in ("cublas", "cublas_lt", "cudnn")),
)
TACTIC_SOURCES = tuple(knob.name for knob in _SOURCES)
_LEVEL = Knob("optimization_level", "builder", "3", tuple("012345"), "How hard the builder tries.")
_WORKSPACE = Knob("workspace_mb", "builder", "all", (), "The most scratch memory for a layer.")
_STREAMS = Knob("aux_streams", "builder", "auto", (), "The most extra streams for parallel layers.")
_TILING = choice("tiling", "none fast moderate full", "How hard the builder tries L2 tiling.")
_COMPATIBILITY = (
    choice("version_compatible", "off on", "Let later TensorRT versions load the plan."),
    choice(
        "hardware_compatibility",
        "none ampere_plus same_compute_capability",
        "Let other GPUs load the plan.",
    ),
)
# Not searched: they trade the time of a build for its luck, and a timing cache hides the first.
_TIMING = (
    Knob("timing_iterations", "builder", "auto", (), "How many runs of a tactic are averaged."),
    Knob("max_tactics", "builder", "auto", (), "The most tactics that are timed for a layer."),
    Knob("tiling_l2_mb", "builder", "auto", (), "How much of the L2 cache tiling aims to use."),
    choice("require_timing_cache", "off on", "Fail a build that needs a timing it does not have."),
)
# A knob's attribute of the builder's config, its trtexec option, and its unit.
LIMITS = {
    "timing_iterations": ("avg_timing_iterations", "--avgTiming", 1),
    "max_tactics": ("max_num_tactics", "--maxTactics", 1),
    "tiling_l2_mb": ("l2_limit_for_tiling", "--l2LimitForTiling", 1 << 20),
}
FLAGS = {
    "refittable": "REFIT",
    "strip_weights": "STRIP_PLAN",
    "require_timing_cache": "ERROR_ON_TIMING_CACHE_MISS",
}
_SEARCHED_ON_RTX = (CUDA_GRAPH, replace(_WORKSPACE, offer=Offer(thorough=("all", "1024"))))
_OTHERS = (
    TF32,
    replace(_LEVEL, offer=Offer(thorough=("3", "2", "4", "5"))),
    replace(_STREAMS, offer=Offer(thorough=("auto", "0", "1", "2"))),
    replace(_TILING, offer=Offer(thorough=_TILING.values)),
    choice("sparsity", "off on", "Use sparse kernels for weights with a 2:4 pattern.", THOROUGH),
    *_SOURCES,
    choice("refittable", "off on", "Let new weights be put into the plan."),
    choice("strip_weights", "off on", "Leave the weights out of the plan, in an ONNX file."),
    choice("profiling_verbosity", "layer_names_only none detailed", "What the plan records."),
    Knob("builder_threads", "builder", "1", (), "The most threads that the builder uses."),
)
KNOBS = (*_SEARCHED_ON_RTX, *_OTHERS, *_TIMING, *_COMPATIBILITY)
RTX_KNOBS = (
    *_SEARCHED_ON_RTX,
    *(replace(knob, offer=Offer()) for knob in _OTHERS),
    *(replace(knob, unavailable="TensorRT-RTX times no tactics") for knob in _TIMING),
    *(replace(knob, unavailable="TensorRT-RTX lacks it") for knob in _COMPATIBILITY),
    choice(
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
        offer=Offer(thorough=("eager", "none")),
    ),
)


def live_knobs(library: Library) -> tuple[Knob, ...]:
    trt = library.trt
    missing = {name for name in TACTIC_SOURCES if not hasattr(trt.TacticSource, name.upper())}
    if not hasattr(trt, "TilingOptimizationLevel"):
        missing.add("tiling")
    missing |= {name for name, flag in FLAGS.items() if not hasattr(trt.BuilderFlag, flag)}
    missing |= {name for name, (of, *_) in LIMITS.items() if not hasattr(trt.IBuilderConfig, of)}
    knobs = []
    for knob in RTX_KNOBS if library.is_rtx else KNOBS:
        if knob.name in missing:
            knobs.append(replace(knob, unavailable=f"{library.name} {trt.__version__} lacks it"))
        elif knob.name == "hardware_compatibility" and not knob.unavailable:
            known = (v for v in knob.values if hasattr(trt.HardwareCompatibilityLevel, v.upper()))
            knobs.append(replace(knob, values=tuple(known)))
        else:
            knobs.append(knob)
    return tuple(knobs)


def build_route(knobs: Mapping[str, str]) -> str:
    """The compiler's knobs are those whose names start with a dash."""
    return trtexec.spell({name: value for name, value in knobs.items() if name.startswith("-")})
