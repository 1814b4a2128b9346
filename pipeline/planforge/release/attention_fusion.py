"""Which attention blocks a built engine runs as one kernel, read from the names of its layers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from planforge.backends.protocol import Layer

# ONNX Runtime gives a layer's op type. TensorRT names a kernel after what it does, or after the
# nodes that it runs, whose names are the user's.
_FUSED_KIND = re.compile(r"Attention$")
_FUSED_NAME = re.compile(r"gemm_mha|_mha_v\d|^_*fmha")
_SOFTMAX = re.compile(r"softmax|SubExpSum", re.IGNORECASE)
_PRODUCT = re.compile(r"matmul|matrix_multiply|gemm", re.IGNORECASE)
_REACH = 6  # layers from a softmax to the product with the values, as with a guard and quantizers


@dataclass(frozen=True)
class Fusion:
    fused: tuple[bool, ...]  # for each block, in the order in which they run
    hidden: bool  # TensorRT can show all the kernels of a compiled region as one layer

    @property
    def unfused(self) -> list[int]:
        return [block for block, fused in enumerate(self.fused, 1) if not fused]

    @property
    def summary(self) -> str:
        """Empty if the layers show nothing."""
        count, unfused = len(self.fused), ", ".join(map(str, self.unfused))
        parts = []
        if count:
            told = f"Attention is fused in {sum(self.fused)} of {count} blocks"
            parts.append(f"{told}, and not in {unfused}." if unfused else f"{told}.")
        if self.hidden:
            parts.append(
                "A compiled region is shown as one layer, so whether any attention in it is fused "
                "cannot be told. From TensorRT 10 on, profiling_verbosity=detailed shows it."
            )
        return " ".join(parts)


def read(layers: Sequence[Layer]) -> Fusion:
    """`layers` are in the order in which they run."""
    shown = [layer for layer in layers if "ForeignNode" not in layer.name]
    blocks = []
    for index, layer in enumerate(shown):
        fused = _FUSED_KIND.search(layer.kind) if layer.kind else _FUSED_NAME.search(layer.name)
        following = shown[index + 1 : index + 1 + _REACH]
        mixes = any(_PRODUCT.search(other.kind or other.name) for other in following)
        if fused or (mixes and _SOFTMAX.search(layer.kind or layer.name)):
            blocks.append(bool(fused))
    return Fusion(tuple(blocks), len(shown) < len(layers))
