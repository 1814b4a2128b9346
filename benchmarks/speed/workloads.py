"""What is measured, and how each workload goes through the real pipeline."""

import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from planforge.io import folders

GPU, CPU = ("tensorrt", "ort_cuda"), ("ort_cpu",)
_IMAGES, _SENTENCES = "imagenet-1000", "sst2/dev.tsv"
_EVERY = 5
_PLANFORGE = Path(sysconfig.get_path("scripts"), "planforge")
_DATA = {
    "resnet50": ("imagenet", _IMAGES),
    "vit": ("imagenet_vit", _IMAGES),
    "distilbert": ("sst2", _SENTENCES),
    "detr": ("photos", _IMAGES),
}


@dataclass(frozen=True)
class Workload:
    model: str
    profile: dict[str, int] | str  # fixed sizes, or a file of conf/profile
    backends: tuple[str, ...]
    in_means: bool = True


WORKLOADS = {
    **{f"resnet50-b{n}": Workload("resnet50", {"batch": n}, GPU) for n in (1, 32)},
    **{f"vit-b{n}": Workload("vit", {"batch": n}, GPU) for n in (1, 32)},
    **{
        f"distilbert-b{n}": Workload("distilbert", {"batch": n, "sequence": 128}, GPU)
        for n in (1, 32)
    },
    "resnet50-b8": Workload("resnet50", {"batch": 8}, CPU),
    "distilbert-b8": Workload("distilbert", {"batch": 8, "sequence": 128}, CPU),
    "distilbert-own-lengths": Workload("distilbert", "texts", GPU + CPU, in_means=False),
    "detr": Workload("detr", "few_images", GPU, in_means=False),
}


def configure(
    workload: Workload, backend: str, values: Mapping[str, object], data: Path, work: Path
) -> Path:
    """The model's project, set to this workload. All but `values` is at its default."""
    project, (group, path) = work / workload.model, _DATA[workload.model]
    if not project.exists():
        samples = _few_images(data / path, work) if workload.model == "detr" else data / path
        choices = [f"model={workload.model}", f"data={group}", f"data.path={samples}"]
        subprocess.run([_PLANFORGE, "init", project, *choices, f"backend={backend}"], check=True)
    profile = workload.profile
    if isinstance(profile, dict):
        (project / "conf/profile/fixed.yaml").write_text(
            yaml.safe_dump({"main": {"dims": profile}})
        )
        profile = "fixed"
    params = yaml.safe_load((project / "params.yaml").read_text())
    params |= {"profile": profile, "backend": backend}
    params["set"] = {"data": params["set"]["data"], **values}
    (project / "params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))
    return project


def build(project: Path) -> None:
    subprocess.run([_PLANFORGE, "build"], cwd=project, check=True)


def _few_images(images: Path, work: Path) -> Path:
    """A detector is slow on the CPU, and its gate needs no labels."""
    folder = work / "photos"
    if not folder.exists():
        with folders.atomic(folder) as partial:
            for image in sorted(images.rglob("*.jpg"))[::_EVERY]:
                shutil.copyfile(image, partial / image.name)
    return folder
