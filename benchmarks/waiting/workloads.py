"""What is measured. A workload sets only what describes its data and its shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import samples

GPU, CPU = ("tensorrt", "ort_cuda"), ("ort_cpu",)
_NORMALIZED = ("data.image.mean=[0.485,0.456,0.406]", "data.image.std=[0.229,0.224,0.225]")
_CROPPED = ("data.image.resize=256", "data.image.interpolation=bicubic", *_NORMALIZED)
_STRETCHED = ("data.image.fit=stretch", "data.image.mean=[0.5]", "data.image.std=[0.5]")
_LETTERBOXED = ("data.image.fit=letterbox", *_NORMALIZED)

Size = int | tuple[int, int, int]  # fixed, or min, opt and max


@dataclass(frozen=True)
class Workload:
    model: str
    samples: Callable[[Path, Path], Path]
    batch: Size
    sequence: Size | None = None
    image: tuple[str, ...] = ()
    backends: tuple[str, ...] = GPU
    goal: tuple[str, ...] = ()  # further overrides, where the defaults are not what is measured

    @property
    def is_padded(self) -> bool:
        """To a fixed length, which flatters packing."""
        return isinstance(self.sequence, int)

    @property
    def has_mixed_lengths(self) -> bool:
        return isinstance(self.sequence, tuple)

    def overrides(self) -> list[str]:
        found = [*self.image, f"profile.main.dims.batch={_spelt(self.batch)}"]
        if self.sequence:
            longest = self.sequence if self.is_padded else self.sequence[-1]
            found.append(f"data.tokenizer.max_length={longest}")
            found.append(f"profile.main.dims.sequence={_spelt(self.sequence)}")
        return [*found, *self.goal]


def _spelt(size: Size) -> str:
    return str(size) if isinstance(size, int) else "{{min:{},opt:{},max:{}}}".format(*size)


WORKLOADS = {
    **{f"resnet50-b{n}": Workload("resnet50", samples.images, n, image=_CROPPED) for n in (1, 32)},
    **{f"vit-b{n}": Workload("vit", samples.images, n, image=_STRETCHED) for n in (1, 32)},
    **{f"distilbert-b{n}": Workload("distilbert", samples.sentences, n, 128) for n in (1, 32)},
    "detr": Workload("detr", samples.photos, (1, 1, 4), image=_LETTERBOXED),
    "dinov2-b8": Workload("dinov2", samples.images, 8, image=_CROPPED),
    "distilbert-own-lengths": Workload(
        "distilbert", samples.sentences, (1, 8, 32), (3, 48, 128), backends=GPU + CPU
    ),
    "reranker": Workload("reranker", samples.passages, 32, (8, 192, 256), backends=GPU + CPU),
    "resnet50-b8": Workload("resnet50", samples.images, 8, image=_CROPPED, backends=CPU),
    "distilbert-b8": Workload("distilbert", samples.sentences, 8, 128, backends=CPU),
}
