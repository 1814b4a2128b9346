"""Where a detection data set keeps its images and its labels."""

from pathlib import Path

from planforge.data.formats import annotations, listing
from planforge.errors import PlanforgeError


def find(data: Path) -> tuple[Path, Path | None]:
    """The folder of images, and the value for `data.annotations` if they are labelled."""
    if data.is_file():
        if data.suffix.lower() != ".json" or not annotations.is_coco(data):
            return data, None
        return data.parent.parent if data.parent.name == "annotations" else data.parent, data
    files = listing.visible(data)
    if not any(file.suffix.lower() in listing.IMAGE_SUFFIXES for file in files):
        return data, None
    coco = sorted(f for f in files if f.suffix.lower() == ".json" and annotations.is_coco(f))
    if len(coco) > 1:
        raise PlanforgeError(
            f"{data} has several COCO files: {', '.join(file.name for file in coco)}. Give one "
            "of them as --data, or add data.annotations=PATH."
        )
    if coco:
        return data, coco[0]
    stems = {file.stem for file in files if file.suffix.lower() in listing.IMAGE_SUFFIXES}
    # YOLO's labels lie where the images do, with `labels` in the place of `images`.
    parts = data.absolute().parts
    mirrors = (
        Path(*parts[:place], "labels", *parts[place + 1 :])
        for place in reversed(range(len(parts)))
        if parts[place] == "images"
    )
    for folder in (data / "labels", data, *mirrors):
        texts = listing.visible(folder) if folder.is_dir() else []
        if any(file.suffix.lower() == ".txt" and file.stem in stems for file in texts):
            return data, folder
    return data, None
