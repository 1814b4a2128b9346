"""An ONNX graph and a route, built into a plan."""

import contextlib
import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planforge.backends.protocol import PLAN_FILE, BuildRequest, Refused
from planforge.backends.tensorrt import compat, parsing, plan_file
from planforge.backends.tensorrt.builder_knobs import (
    FLAGS,
    LIMITS,
    TACTIC_SOURCES,
    build_route,
    live_knobs,
)
from planforge.backends.tensorrt.library import Library
from planforge.io import folders, records
from planforge.routes import trtexec
from planforge.routes.knob import with_defaults
from planforge.shapes.profile import Profile


def build(library: Library, builder: Any, request: BuildRequest) -> None:
    network, _parser = parsing.parse(library, builder, request)  # the parser owns the weights
    config = _configure(library, builder, network, request)
    compat.configure(library.trt, config, network, request)
    plan = Path(request.engine.folder) / PLAN_FILE
    try:
        plan_file.compile_into(plan, library, builder, network, config)
    except Refused as refusal:
        raise parsing.with_its_node(refusal, request.node_names) from None
    if request.engine.knobs.get("strip_weights") == "on":
        folders.link_files(Path(request.graph), Path(request.engine.folder))
    if request.timing_cache and not library.is_rtx:
        keep_timings(config, Path(request.timing_cache))


def keep_timings(config: Any, file: Path) -> None:
    """Together with those that workers on other GPUs have added to `file` during this build."""
    ours = config.get_timing_cache()
    if ours is None:  # TensorRT took the file for another device's, and would do so every time
        file.unlink(missing_ok=True)
        return
    theirs = config.create_timing_cache(file.read_bytes()) if file.exists() else None
    if theirs is not None:
        ours.combine(theirs, ignore_mismatch=False)
    records.write_atomically(file, bytes(ours.serialize()))


def _configure(library: Library, builder: Any, network: Any, request: BuildRequest) -> Any:
    import polygraphy.config

    polygraphy.config.USE_TENSORRT_RTX = library.is_rtx  # read as its backend is imported
    from polygraphy.backend.trt import CreateConfig
    from polygraphy.exception import PolygraphyException

    trt = library.trt
    knobs = with_defaults(live_knobs(library), request.engine.knobs)
    arguments = _config_arguments(trt, knobs)
    arguments["profiles"] = [_profile(profile) for profile in request.engine.profiles]
    try:
        if library.is_rtx:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            create = CreateConfigRTX(**arguments, **_rtx_target(knobs["compute_capability"]))
        else:
            cache = request.timing_cache
            existing = cache if cache and Path(cache).exists() else None
            create = CreateConfig(**arguments, load_timing_cache=existing)
        config = create(builder, network)
    except (PolygraphyException, RuntimeError) as error:
        raise library.refusal(f"refused the settings: {error}") from None
    (config.set_flag if knobs["tf32"] == "on" else config.clear_flag)(trt.BuilderFlag.TF32)
    for knob, flag in FLAGS.items():
        if knobs[knob] == "on":
            config.set_flag(getattr(trt.BuilderFlag, flag))
    _set_limits(config, knobs)
    # Always, because the builder outlives this build.
    _set_number(builder, "max_threads", "builder_threads", int(knobs["builder_threads"]))
    if route := build_route(knobs):
        _set_build_route(config, route)
    return config


def _set_limits(config: Any, knobs: Mapping[str, str]) -> None:
    if knobs["tiling_l2_mb"] != "auto" and knobs["tiling"] == "none":
        raise Refused("tiling_l2_mb has no effect with tiling=none. Set tiling too, or remove it.")
    for name, (attribute, _, unit) in LIMITS.items():
        if knobs[name] != "auto":
            _set_number(config, attribute, name, int(knobs[name]) * unit)


def _set_number(owner: Any, attribute: str, knob: str, number: int) -> None:
    """TensorRT keeps the old value in place of one that it dislikes, and raises nothing."""
    if number < 1:
        raise Refused(f"{knob} is 0. Make it 1 or more.")
    if getattr(owner, attribute) != number:
        with contextlib.suppress(TypeError):  # it does not fit the C++ type
            setattr(owner, attribute, number)
    if getattr(owner, attribute) != number:
        raise Refused(f"TensorRT does not take this value of {knob}. Lower it, or remove it.")


def _set_build_route(config: Any, route: str) -> None:
    """TensorRT raises for no bad route: it builds an illegal value as if it were the default."""
    known = trtexec.read_knobs(getattr(config, "all_build_routes", ""))
    if not known:
        raise Refused("this TensorRT has no compiler knobs. They came with 11.1, on Linux.")
    trtexec.parse_expression(route, known)
    config.build_route = route
    if config.build_route.split() != route.split():
        raise Refused(f"TensorRT was given the route {route!r}, but holds {config.build_route!r}.")


def _config_arguments(trt: Any, knobs: Mapping[str, str]) -> dict[str, Any]:
    sources = [name.upper() for name in TACTIC_SOURCES if knobs[name] == "on"]
    arguments = {
        "builder_optimization_level": int(knobs["optimization_level"]),
        "sparse_weights": knobs["sparsity"] == "on",
        "version_compatible": knobs["version_compatible"] == "on",
        "profiling_verbosity": getattr(
            trt.ProfilingVerbosity, knobs["profiling_verbosity"].upper()
        ),
        "tactic_sources": [
            getattr(trt.TacticSource, s) for s in sources if hasattr(trt.TacticSource, s)
        ],
    }
    if knobs["workspace_mb"] != "all":
        limit = int(knobs["workspace_mb"]) << 20
        arguments["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: limit}
    if knobs["aux_streams"] != "auto":
        arguments["max_aux_streams"] = int(knobs["aux_streams"])
    if knobs["tiling"] != "none":
        level = getattr(trt.TilingOptimizationLevel, knobs["tiling"].upper())
        arguments["tiling_optimization_level"] = level
    if knobs["hardware_compatibility"] != "none":
        level = getattr(trt.HardwareCompatibilityLevel, knobs["hardware_compatibility"].upper())
        arguments["hardware_compatibility_level"] = level
    return arguments


def _rtx_target(target: str) -> dict[str, Any]:
    if target.isdigit():
        return {"compute_capabilities": [divmod(int(target), 10)]}
    return {"use_gpu": target == "current"}


def _profile(profile: Profile) -> Any:
    from polygraphy.backend.trt import Profile as PolygraphyProfile

    converted = PolygraphyProfile()
    for name, sizes in {**profile.shapes, **profile.values}.items():
        # Polygraphy reads names as wildcards.
        converted.add(glob.escape(name), sizes.min, sizes.opt, sizes.max)
    return converted
