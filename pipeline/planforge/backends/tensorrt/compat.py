"""Where TensorRT 8.6 and 10 differ from 11. Each difference is found by capability."""

import warnings
from collections.abc import Collection
from typing import Any

from planforge.backends.protocol import BuildRequest


def is_strongly_typed(trt: Any) -> bool:
    return hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def max_opset(trt: Any) -> int:
    """The parser of 8.6 ignores what later opsets added to its ops. From 10 on, a parser refuses
    an op that it lacks, which is then expanded."""
    return 23 if is_strongly_typed(trt) else 17


def has_attention(trt: Any) -> bool:
    return hasattr(trt, "IAttentionInputLayer")


def parser_refits(trt: Any) -> bool:
    return hasattr(trt, "OnnxParserRefitter")


def refits_transposed(trt: Any) -> bool:
    """In a refittable plan of 8.6, a Gemm with `transB` that follows attention computes garbage."""
    return parser_refits(trt)


def precisions(trt: Any, capability: tuple[int, int]) -> tuple[str, ...]:
    # TensorRT 8.6 lists FP8 among its types, but has no kernels for it.
    typed, ampere = is_strongly_typed(trt), capability >= (8, 0)
    available = {
        "fp32": True,
        "tf32": ampere,
        "fp16": True,
        "int8": True,
        "bf16": ampere and hasattr(trt.DataType, "BF16"),
        "fp8": typed and capability >= (8, 9),
        "int4": ampere and hasattr(trt.DataType, "INT4"),
    }
    return tuple(name for name, present in available.items() if present)


def create_network(trt: Any, builder: Any) -> Any:
    flags = trt.NetworkDefinitionCreationFlag
    flag = flags.STRONGLY_TYPED if is_strongly_typed(trt) else flags.EXPLICIT_BATCH
    return builder.create_network(1 << int(flag))


def configure(trt: Any, config: Any, network: Any, request: BuildRequest) -> None:
    if hasattr(trt.PreviewFeature, "PROFILE_SHARING_0806") and not is_strongly_typed(trt):
        # Each CUDA graph has its own execution context, and they share profiles.
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    if request.precisions and not is_strongly_typed(trt):
        # Types in the graph are only hints here: flags allow a precision, constraints forbid it.
        for precision in request.precisions:
            config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
        if _pin_fp32(trt, network, set(request.keep_fp32)):
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def _pin_fp32(trt: Any, network: Any, tensors: Collection[str]) -> bool:
    pinned = False
    for layer in network:
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        if any(output.name in tensors and output.dtype == trt.float32 for output in outputs):
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
            pinned = True
    return pinned


def scratch_size(engine: Any) -> int:
    if hasattr(engine, "device_memory_size_v2"):
        return int(engine.device_memory_size_v2)
    return int(engine.device_memory_size)


def context_on_scratch(trt: Any, engine: Any, pointer: int) -> Any:
    """An execution context whose activations live in memory that others share."""
    if hasattr(trt, "ExecutionContextAllocationStrategy"):
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = engine.create_execution_context(strategy)
    else:
        context = engine.create_execution_context_without_device_memory()
    if context is not None and hasattr(context, "set_device_memory"):
        context.set_device_memory(pointer, scratch_size(engine))
    elif context is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            context.device_memory = pointer
    return context


def failed_node(error: Any, node_names: tuple[str, ...]) -> tuple[str, str]:
    """Its name and its op, as far as they are known."""
    if hasattr(error, "node_name"):
        return str(error.node_name()), str(error.node_operator())
    return node_names[error.node()] if 0 <= error.node() < len(node_names) else "", ""


def trtexec_flags(trt: Any, request: BuildRequest, cuda_graph: bool) -> list[str]:
    flags = ["--decomposableAttentions=*"] if has_attention(trt) else []
    if not hasattr(trt.BuilderFlag, "FP16"):  # from 11 on, strong typing and graphs are the default
        return flags if cuda_graph else [*flags, "--noCudaGraph"]
    flags += ["--useCudaGraph"] if cuda_graph else []
    if is_strongly_typed(trt):
        return [*flags, "--stronglyTyped"]
    return [*flags, *(f"--{precision}" for precision in request.precisions)]
