"""Triton's settings for an ONNX Runtime session."""

from typing import Any

from planforge.backends.declaration import Served
from planforge.backends.onnxruntime import session_knobs
from planforge.routes.knob import with_defaults

_GRAPH_LEVELS = {"basic": -1, "extended": 1, "none": 2}
_PARAMETERS = {
    "threads": "intra_op_thread_count",
    "parallel_nodes": "execution_mode",
    "memory_arena": "enable_mem_arena",
    "memory_pattern": "enable_mem_pattern",
}
_NO_SETTING = (
    "spinning dynamic_blocks flush_denormals prepacking skip_layer_norm_fusion cuda_graph".split()
)


def settings(served: Served) -> dict[str, Any]:
    on_gpu = served.platform.name == "ort_cuda"
    known = session_knobs.CUDA_KNOBS if on_gpu else session_knobs.CPU_KNOBS
    defaults, knobs = with_defaults(known, {}), with_defaults(known, served.knobs)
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
        usual = session_knobs.provider_options(defaults, 0, None)
        # The provider's graphs need inputs at fixed addresses, which Triton does not keep.
        ours = session_knobs.provider_options(knobs | {"cuda_graph": "off"}, 0, None)
        if options := {key: value for key, value in ours.items() if usual.get(key) != value}:
            accelerator = {"name": "cuda", "parameters": options}
            optimization["execution_accelerators"] = {"gpu_execution_accelerator": [accelerator]}
    for name in changed.keys() & _NO_SETTING:
        served.note(
            f"Triton has no setting for {name}={changed[name]}, so latency there may differ."
        )
    content: dict[str, Any] = {"platform": "onnxruntime_onnx", "parameters": parameters}
    if served.plugins:
        content["model_operations"] = {"op_library_filename": list(map(str, served.plugins))}
    return content | ({"optimization": optimization} if optimization else {})
