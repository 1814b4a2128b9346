"""The CUDA provider's options, as knobs."""

from collections.abc import Mapping

from planforge.backends.cuda.gpu_session import CUDA_GRAPH, TF32
from planforge.backends.onnxruntime.sessions import SESSION_KNOBS, flag
from planforge.backends.rewrite_knobs import LEAN_CONVS
from planforge.routes.knob import ON_OFF, Knob

_ARENA = {"power_of_two": "kNextPowerOfTwo", "as_requested": "kSameAsRequested"}
# The provider calls cuDNN's slow fallback list DEFAULT, though it is not the default.
_CONV_SEARCH = {"exhaustive": "EXHAUSTIVE", "heuristic": "HEURISTIC", "fallback": "DEFAULT"}
_ATTENTION = {
    "auto": 0,
    "flash": 1,
    "efficient": 2,
    "trt_fused": 4,
    "cudnn_flash": 8,
    "math": 16,
    "trt_flash": 32,
    "trt_cross": 64,
    "trt_causal": 128,
    "lean": 256,
    "decoder": 512,
}


def _switch(name: str, default: str, text: str, *needs: str) -> Knob:
    return Knob(name, "builder", default, ON_OFF, text, needs)


_SWITCHES = {
    "enable_cuda_graph": CUDA_GRAPH,
    "use_tf32": TF32,
    "prefer_nhwc": _switch("nhwc", "off", "Run convolutions channels-last.", "conv"),
    "fuse_conv_bias": _switch("fuse_conv_bias", "off", "Fuse the bias into convolutions.", "conv"),
    "cudnn_conv_use_max_workspace": _switch(
        "conv_max_workspace", "on", "Off limits cuDNN's search to 32 MB.", "conv"
    ),
    "cudnn_conv1d_pad_to_nc1d": _switch(
        "conv1d_pad_to_nc1d", "off", "Pad 1-D convolutions to [N,C,1,D], not [N,C,D,1].", "conv1d"
    ),
    "enable_skip_layer_norm_strict_mode": _switch(
        "strict_skip_layer_norm", "off", "Accumulate SkipLayerNorm in FP32.", "layer_norm"
    ),
    "do_copy_in_default_stream": _switch("copy_in_default_stream", "on", "Copy on that stream."),
    "use_ep_level_unified_stream": _switch(
        "unified_stream", "off", "One stream for all threads. Only Triton can have more."
    ),
}
KNOBS = (
    *SESSION_KNOBS,
    LEAN_CONVS,
    *_SWITCHES.values(),
    Knob("memory_limit_mb", "builder", "none", (), "The most that the arena may hold."),
    Knob("arena_strategy", "builder", "power_of_two", tuple(_ARENA), "How the arena grows."),
    Knob(
        "conv_algo_search",
        "builder",
        "exhaustive",
        tuple(_CONV_SEARCH),
        "How cuDNN picks a convolution algorithm.",
        needs=("conv",),
    ),
    Knob(
        "attention",
        "builder",
        "auto",
        tuple(_ATTENTION),
        "The kernel for fused attention ops.",
        needs=("attention",),
    ),
    _switch("cpu_nodes", "off", "Accept compute nodes that have no CUDA kernel, on the CPU."),
)


def provider_options(knobs: Mapping[str, str], device: int, stream: int | None) -> dict[str, str]:
    options = {key: flag(knobs[knob.name]) for key, knob in _SWITCHES.items()}
    options["device_id"] = str(device)
    options["arena_extend_strategy"] = _ARENA[knobs["arena_strategy"]]
    options["cudnn_conv_algo_search"] = _CONV_SEARCH[knobs["conv_algo_search"]]
    options["sdpa_kernel"] = str(_ATTENTION[knobs["attention"]])
    if knobs["memory_limit_mb"] != "none":
        options["gpu_mem_limit"] = str(int(knobs["memory_limit_mb"]) << 20)
    if stream is not None:
        options["user_compute_stream"] = str(stream)
    return options
