"""ONNX Runtime's session and provider options, as knobs."""

from collections.abc import Mapping

from planforge.backends.cuda.gpu_knobs import CUDA_GRAPH, TF32
from planforge.routes.knob import FIRST_GUESS, ON_OFF, QUICK, THOROUGH, Knob, Offer, choice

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


_SHARED = (
    choice(
        "graph_optimization",
        "all extended basic none",
        "The graph optimization level.",
        Offer(thorough=("all", "extended", "basic")),
    ),
    choice("memory_pattern", "on off", "Plan one allocation for each input shape.", THOROUGH),
)
CPU_KNOBS = (
    *_SHARED,
    Knob("threads", "builder", "auto", (), "Threads within a node. `auto` is one for each core."),
    choice(
        "skip_layer_norm_fusion",
        "on off",
        "Fuse a residual into the layer norm after it. That kernel can be slower than the two.",
        Offer(ON_OFF, first="off"),
        needs="layer_norm",
    ),
    choice("dynamic_blocks", "off on", "Hand out loop work in shrinking blocks.", QUICK),
    choice("parallel_nodes", "off on", "Run independent nodes at the same time.", THOROUGH),
    choice("spinning", "on off", "Idle threads spin instead of sleeping.", THOROUGH),
    choice("flush_denormals", "off on", "Treat denormal numbers as zero.", THOROUGH),
    choice("prepacking", "on off", "Repack weights for the kernels at load.", THOROUGH),
    choice("memory_arena", "on off", "Keep freed memory for the next run."),
)
_SWITCHES = {
    "enable_cuda_graph": CUDA_GRAPH,
    "use_tf32": TF32,
    "prefer_nhwc": choice("nhwc", "off on", "Run convolutions channels-last.", FIRST_GUESS, "conv"),
    "fuse_conv_bias": choice("fuse_conv_bias", "off on", "Fuse in the bias.", FIRST_GUESS, "conv"),
    "cudnn_conv_use_max_workspace": choice(
        "conv_max_workspace", "on off", "Off limits cuDNN's search to 32 MB.", THOROUGH, "conv"
    ),
    "cudnn_conv1d_pad_to_nc1d": choice(
        "conv1d_pad_to_nc1d", "off on", "Pad to [N,C,1,D], not [N,C,D,1].", QUICK, "conv1d"
    ),
    "enable_skip_layer_norm_strict_mode": choice(
        "strict_skip_layer_norm", "off on", "Accumulate SkipLayerNorm in FP32.", needs="layer_norm"
    ),
    "do_copy_in_default_stream": choice("copy_in_default_stream", "on off", "Copy on that stream."),
    "use_ep_level_unified_stream": choice(
        "unified_stream", "off on", "One stream for all threads."
    ),
}
_KERNELS = Offer(thorough=tuple(_ATTENTION)[:6], when={"fused_attention": ("on", "packed")})
CUDA_KNOBS = (
    *_SHARED,
    *_SWITCHES.values(),
    Knob("memory_limit_mb", "builder", "none", (), "The most that the arena may hold."),
    choice("arena_strategy", " ".join(_ARENA), "How the arena grows.", Offer((), tuple(_ARENA))),
    choice(
        "conv_algo_search",
        " ".join(_CONV_SEARCH),
        "How cuDNN picks a convolution algorithm.",
        Offer(thorough=("exhaustive", "heuristic")),
        needs="conv",
    ),
    choice("attention", " ".join(_ATTENTION), "The fused attention kernel.", _KERNELS, "attention"),
    choice("cpu_nodes", "off on", "Accept compute nodes that have no CUDA kernel, on the CPU."),
)


def flag(value: str) -> str:
    return "1" if value == "on" else "0"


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
