"""What is measured, and how each workload goes through the real pipeline."""

import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import yaml

GPU, CPU = ("tensorrt", "ort_cuda"), ("ort_cpu",)
_IMAGES, _SENTENCES = "imagenet-1000", "sst2/dev.tsv"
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


def build(workload: Workload, backend: str, python: str | None, data: Path, work: Path) -> Path:
    """The model's project, with this workload released at the default settings."""
    project, planforge = work / workload.model, Path(sysconfig.get_path("scripts"), "planforge")
    group, path = _DATA[workload.model]
    if not project.exists():
        choices = [f"model={workload.model}", f"data={group}", f"data.path={data / path}"]
        subprocess.run([planforge, "init", project, *choices, f"backend={backend}"], check=True)
    profile = workload.profile
    if isinstance(profile, dict):
        (project / "conf/profile/fixed.yaml").write_text(
            yaml.safe_dump({"main": {"dims": profile}})
        )
        profile = "fixed"
    params = yaml.safe_load((project / "params.yaml").read_text())
    params |= {"profile": profile, "backend": backend}
    params["set"]["backend.python"] = python
    (project / "params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))
    subprocess.run([planforge, "build"], cwd=project, check=True)
    return project
