"""A release's runtime knobs, as Triton's settings."""

from collections.abc import Callable
from typing import Any

from planforge.routes.knob import with_defaults
from planforge.runtime.manifest import Manifest

_GRAPH_LEVELS = {"basic": -1, "extended": 1, "none": 2}
_PARAMETERS = {
    "threads": "intra_op_thread_count",
    "parallel_nodes": "execution_mode",
    "memory_arena": "enable_mem_arena",
    "memory_pattern": "enable_mem_pattern",
}
_NO_SETTING = (
    "gelu_approximation",
    "spinning",
    "dynamic_blocks",
    "flush_denormals",
    "prepacking",
    "skip_layer_norm_fusion",
    "cuda_graph",
)


def for_tensorrt(manifest: Manifest, max_batch_size: int) -> dict[str, Any]:
    """With CUDA graphs, one is captured for the shape that each profile is tuned for."""
    if manifest.knobs.get("cuda_graph") != "on":
        return {}
    batched, specs = max_batch_size > 0, []
    for profile in manifest.profiles:
        first = next(iter(profile.shapes.values()))
        shapes = {name: {"dim": list(r.opt[batched:])} for name, r in profile.shapes.items()}
        spec = {"batch_size": first.opt[0] if batched else 0, "input": shapes}
        if spec not in specs and not (batched and first.opt[0] > max_batch_size):
            specs.append(spec)
    return {"optimization": {"cuda": {"graphs": True, "graph_spec": specs}}}


def for_onnx_runtime(manifest: Manifest, note: Callable[[str], None]) -> dict[str, Any]:
    from planforge.backends.onnxruntime import cpu_provider, cuda_options  # they import the runtime

    on_gpu = manifest.backend.name == "ort_cuda"
    known = cuda_options.KNOBS if on_gpu else cpu_provider.KNOBS
    defaults, knobs = with_defaults(known, {}), with_defaults(known, manifest.knobs)
    changed = {name: knobs[name] for name in defaults if knobs[name] != defaults[name]}
    parameters = {
        _PARAMETERS[name]: {"string_value": {"on": "1", "off": "0"}.get(value, value)}
        for name, value in changed.items()
        if name in _PARAMETERS
    }
    optimization: dict[str, Any] = {}
    if "graph_optimization" in changed:
        optimization["graph"] = {"level": _GRAPH_LEVELS[changed["graph_optimization"]]}
    if on_gpu:
        usual = cuda_options.provider_options(defaults, 0, None)
        # The provider's graphs need inputs at fixed addresses, which Triton does not keep.
        ours = cuda_options.provider_options(knobs | {"cuda_graph": "off"}, 0, None)
        if options := {key: value for key, value in ours.items() if usual.get(key) != value}:
            accelerator = {"name": "cuda", "parameters": options}
            optimization["execution_accelerators"] = {"gpu_execution_accelerator": [accelerator]}
    for name in changed.keys() & _NO_SETTING:
        note(f"Triton has no setting for {name}={changed[name]}, so latency there may differ.")
    return {"parameters": parameters, **({"optimization": optimization} if optimization else {})}
