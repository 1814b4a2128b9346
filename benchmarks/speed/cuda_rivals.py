"""An FP16 model in ONNX Runtime's default CUDA session, and torch.compile."""

from collections.abc import Callable

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from planforge.backends.protocol import ONNX_FILE
from planforge.io.frames import Arrays

from .race import Contender, Race, in_this_process


def rivals(race: Race, module: torch.nn.Module) -> dict[str, Contender]:
    return {"FP16, default session": _session(race), "`torch.compile`": _compiled(race, module)}


def attention(race: Race) -> str | None:
    """The fastest for torch.compile, instead of the one that exports well.

    When compiled, some versions of transformers give attention a mask even if the model takes
    none, which rules out PyTorch's fused kernels. A name that they do not know gets no mask.
    """
    if len(race.spec.signature.inputs) > 1:
        return None
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "unmasked"


def _session(race: Race) -> Contender:
    model = onnx.load(race.workspace.export("main").graph / ONNX_FILE)
    half = convert_float_to_float16(model, keep_io_types=True).SerializeToString()
    session = onnxruntime.InferenceSession(half, providers=["CUDAExecutionProvider"])
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise SystemExit("ONNX Runtime fell back to the CPU, so there is no baseline.")
    names = [output.name for output in session.get_outputs()]

    def stage(feed: Arrays) -> Callable[[], object]:
        binding = session.io_binding()
        for name, array in feed.items():
            on_device = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
            binding.bind_ortvalue_input(name, on_device)
        for name in names:
            binding.bind_output(name, "cuda", 0)
        return lambda: session.run_with_iobinding(binding)

    return in_this_process(
        lambda feed: dict(zip(names, session.run(None, feed), strict=True)), stage
    )


def _compiled(race: Race, module: torch.nn.Module) -> Contender:
    compiled = torch.compile(module.half().cuda(), mode="reduce-overhead")
    first = race.spec.signature.outputs[0].name

    def stage(feed: Arrays) -> Callable[[], torch.Tensor]:
        tensors = {name: torch.tensor(array).cuda() for name, array in feed.items()}
        tensors = {n: t.half() if t.is_floating_point() else t for n, t in tensors.items()}

        @torch.inference_mode()
        def call() -> torch.Tensor:
            output = compiled(**tensors)[first]
            torch.cuda.synchronize()
            return output

        return call

    return in_this_process(lambda feed: {first: stage(feed)().float().cpu().numpy()}, stage)
