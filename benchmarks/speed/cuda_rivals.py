"""torch.compile, in FP16 and with CUDA graphs."""

from collections.abc import Callable

import torch
import transformers
from benchmarks.waiting.exports import pretrained
from benchmarks.waiting.workloads import WORKLOADS
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from planforge.io.frames import Arrays

from .race import Race, Rivals, in_this_process

_CALLS_TO_RECORD = 3  # a shape's CUDA graph is recorded on one of its first calls


def rivals(race: Race) -> Rivals:
    torch.compiler.reset()  # or a model's second workload is compiled for batches of any size
    workload = WORKLOADS[race.workload]
    module = pretrained(workload.model, _attention(race)).half().cuda()
    compiled = torch.compile(module, mode="reduce-overhead")
    names = [output.name for output in race.spec.signature.outputs]

    def call_for(feed: Arrays) -> Callable[[], dict[str, torch.Tensor]]:
        tensors = {name: torch.tensor(array).cuda() for name, array in feed.items()}
        tensors = {n: t.half() if t.is_floating_point() else t for n, t in tensors.items()}
        for tensor in tensors.values() if workload.has_mixed_lengths else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 1)  # or it compiles twice to learn that

        @torch.inference_mode()
        def call() -> dict[str, torch.Tensor]:
            outputs = compiled(**tensors)
            torch.cuda.synchronize()
            return outputs

        return call

    def run(feed: Arrays) -> Arrays:
        outputs = call_for(feed)()
        return {name: outputs[name].float().cpu().numpy() for name in names}

    def stage(feed: Arrays) -> Callable[[], object]:
        call = call_for(feed)
        for _ in range(_CALLS_TO_RECORD):
            call()
        return call

    return {"`torch.compile`": [in_this_process(run, stage)]}


def _attention(race: Race) -> str | None:
    """The fastest for torch.compile, instead of the one that exports well.

    When compiled, some versions of transformers give attention a mask even if the model takes
    none, which rules out PyTorch's fused kernels. A name that they do not know gets no mask.
    """
    if len(race.spec.signature.inputs) > 1:
        return None
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "unmasked"
