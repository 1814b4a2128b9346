"""The trtexec command that builds and times what a request describes."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from planforge.backends.plugin_files import lists_its_plugins
from planforge.backends.protocol import ONNX_FILE, PLAN_FILE, BuildRequest
from planforge.backends.tensorrt import compat
from planforge.backends.tensorrt.builder_knobs import KNOBS, LIMITS, TACTIC_SOURCES, build_route
from planforge.backends.tensorrt.library import Library
from planforge.routes.knob import with_defaults
from planforge.shapes.profile import CORNERS

_NUMBERS = {
    "optimization_level": "--builderOptimizationLevel={}",
    "workspace_mb": "--memPoolSize=workspace:{}",
    "aux_streams": "--maxAuxStreams={}",
    "profiling_verbosity": "--profilingVerbosity={}",
}
_CHOICES = {
    ("tf32", "off"): "--noTF32",
    ("sparsity", "on"): "--sparsity=enable",
    ("refittable", "on"): "--refit",
    ("strip_weights", "on"): "--stripWeights",
    ("require_timing_cache", "on"): "--errorOnTimingCacheMiss",
    ("version_compatible", "on"): "--versionCompatible",
    ("hardware_compatibility", "ampere_plus"): "--hardwareCompatibilityLevel=ampere+",
    (
        "hardware_compatibility",
        "same_compute_capability",
    ): "--hardwareCompatibilityLevel=sameComputeCapability",
    **{
        ("tiling", n): f"--tilingOptimizationLevel={i}"
        for i, n in enumerate(("fast", "moderate", "full"), 1)
    },
}


def command(library: Library, request: BuildRequest) -> str:
    knobs, trt = with_defaults(KNOBS, request.engine.knobs), library.trt
    changed = {knob.name: knobs[knob.name] for knob in KNOBS if knobs[knob.name] != knob.default}
    words = ["tensorrt_rtx" if library.is_rtx else "trtexec", f"--onnx={request.graph}/{ONNX_FILE}"]
    words += [f"--saveEngine={PLAN_FILE}", *_shapes(request)]
    words += [form.format(changed[name]) for name, form in _NUMBERS.items() if name in changed]
    words += [_CHOICES[pair] for pair in changed.items() if pair in _CHOICES]
    for name, (_, option, unit) in LIMITS.items():
        words += [f"{option}={int(changed[name]) * unit}"] if name in changed else []
    words += _tactic_sources(changed)
    for path in request.engine.plugins:
        words.append(f"--{'dynamic' if lists_its_plugins(Path(path)) else 'static'}Plugins={path}")
    words += compat.trtexec_flags(trt, request, knobs["cuda_graph"] == "on")
    if route := build_route(knobs):
        words.append(f"--setBuildRoute={route}")
    return shlex.join(words)


def _tactic_sources(changed: Mapping[str, str]) -> list[str]:
    signed = [
        ("+" if changed[n] == "on" else "-") + n.upper() for n in TACTIC_SOURCES if n in changed
    ]
    return [f"--tacticSources={','.join(signed)}"] if signed else []


def _shapes(request: BuildRequest) -> Iterator[str]:
    spec = request.engine
    varying = [
        s.name for s in spec.signature.inputs if s.is_shape_tensor or str in map(type, s.dims)
    ]
    for index, profile in enumerate(spec.profiles if varying else ()):
        if len(spec.profiles) > 1:
            yield f"--profile={index}"
        ranges = profile.shapes | profile.values
        for corner in CORNERS:
            sizes = {name: "x".join(map(str, ranges[name].corner(corner))) for name in varying}
            # trtexec takes a name with a colon in it between single quotes.
            pairs = (f"'{n}':{s}" if ":" in n else f"{n}:{s}" for n, s in sizes.items())
            yield f"--{corner}Shapes={','.join(pairs)}"
