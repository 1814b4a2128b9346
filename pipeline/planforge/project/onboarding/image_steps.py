"""`data.image`, from how a model's own library prepares its images."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from planforge import user_code
from planforge.errors import PlanforgeError
from planforge.processing.images import ImageEncoder
from planforge.processing.settings import ImageSettings
from planforge.project.onboarding.drafted import Drafted
from planforge.project.onboarding.model_files import ModelFiles, is_installed
from planforge.shapes.signature import Signature, TensorSpec

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_ANY_SIZE = Signature((TensorSpec("image", "float32", ("batch", 3, "height", "width")),), ())


def of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` is a `pretrained_cfg`."""
    size, mode = list(config["input_size"][1:]), config.get("crop_mode", "center")
    if mode == "border":
        raise PlanforgeError("timm's crop_mode `border` has no match. Give samples as .npz.")
    return {
        "size": size,
        "fit": "stretch_crop" if mode == "squash" else "crop",
        "resize": max(int(min(size) / config.get("crop_pct", 0.875)), min(size)),
        "centre": "nearest",
        "interpolation": config.get("interpolation", "bicubic"),
        "mean": list(config["mean"]),
        "std": list(config["std"]),
    }


def of_transformers(files: ModelFiles, found: Drafted) -> dict[str, Any] | None:
    """The same keys mean different things to different processors, so each reading is tried."""
    config = files.processor("image_processor")
    if not config.keys() & {"size", "image_mean", "image_processor_type"}:
        return None
    if not is_installed("transformers"):
        return next(_readings(config), None)
    import transformers

    transformers.logging.set_verbosity_error()
    name, pinned = files.pretrained
    processor = user_code.call(
        f"loading the image processor of {name}",
        lambda: transformers.AutoImageProcessor.from_pretrained(name, **pinned),
    )
    readings = list(_readings(processor.to_dict()))
    wanted = [(image, np.asarray(processor(image)["pixel_values"][0])) for image in _test_cards()]
    errors = [max(_error(one, *pair) for pair in wanted) for one in readings]
    if min(errors, default=1) > 0.02:
        found.note(
            f"warning: no setting of data.image prepares images as {type(processor).__name__} "
            "does. conf/data/own.yaml has the nearest, so results will differ from the library's"
        )
    # Of those that agree, the first is the simplest.
    return next((r for r, e in zip(readings, errors, strict=True) if e <= min(errors) + 1e-3), None)


def _readings(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The likeliest first."""
    size, crop = _sides(config.get("size")), _sides(config.get("crop_size"))
    side, longest = size.get("shortest_edge"), size.get("longest_edge")
    fixed = [size["height"], size["width"]] if "height" in size else [side or 0] * 2
    shapes: list[dict[str, Any]] = []
    if "height" in crop and config.get("do_center_crop", True):
        fit = "crop" if side else "stretch_crop"
        kept = [crop["height"], crop["width"]]
        resize = max(side or size.get("height") or 0, min(kept))
        shapes += [
            {"size": kept, "fit": one, "resize": resize} for one in dict.fromkeys((fit, "crop"))
        ]
    if fixed[0] and config.get("crop_pct"):
        resize = max(int(min(fixed) / config["crop_pct"]), min(fixed))
        shapes.append(
            {"size": shapes[0]["size"] if shapes else fixed, "fit": "crop", "resize": resize}
        )
    if side and longest:
        shapes.append({"fit": "scale", "resize": side, "longest": longest})
    if fixed[0]:
        shapes += [{"size": fixed, "fit": "stretch"}, {"size": fixed, "fit": "crop"}]
    values: dict[str, Any] = {"interpolation": _FILTERS.get(config.get("resample", 2), "bilinear")}
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if (divisor := round(1 / factor, 4)) != 255:
        values["divisor"] = divisor
    if config.get("do_flip_channel_order"):
        values["channels"] = "bgr"
    if config.get("do_normalize", True) and config.get("image_mean") is not None:
        values |= {key: np.ravel(config[f"image_{key}"]).tolist() for key in ("mean", "std")}
    return (shape | values for shape in shapes or [{"size": [224, 224]}])


def _sides(size: Any) -> dict[str, int]:
    if isinstance(size, int):
        return {"height": size, "width": size}
    if isinstance(size, (list, tuple)):
        return dict(zip(("height", "width"), size, strict=False))
    return {key: value for key, value in (size or {}).items() if value}


def _test_cards() -> Iterator[Image.Image]:
    """Blotches, which a wrong size or crop moves and a slightly different filter hardly changes."""
    blotches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    for size in ((500, 375), (301, 640)):
        yield Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def _error(reading: Mapping[str, Any], image: Image.Image, wanted: Any) -> float:
    encoder = ImageEncoder(ImageSettings(**reading), _ANY_SIZE)
    ours = encoder.encode(image, "a test card").feed["image"][0]
    return float(np.abs(ours - wanted).mean() / wanted.std()) if ours.shape == wanted.shape else 9
