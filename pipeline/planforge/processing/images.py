"""Images to a model's input."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.processing.encoded import Encoded, Encoder, Placement, described
from planforge.processing.settings import ImageSettings
from planforge.shapes.signature import Signature

MAX_PIXELS = 64_000_000
# Not whatever Pillow can open: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


class ImageEncoder(Encoder):
    def __init__(self, settings: ImageSettings, signature: Signature) -> None:
        if len(signature.inputs) != 1 or len(signature.inputs[0].dims) != 4:
            raise PlanforgeError(
                "images can fill one input of rank 4, but the model takes "
                f"{', '.join(map(str, signature.inputs))}. Use data.loader, or save .npz files."
            )
        self._settings, self._spec = settings, signature.inputs[0]
        _, *dims = self._spec.dims
        self._channels_first = dims[0] in (1, 3) or dims[2] not in (1, 3)
        channels, *size = dims if self._channels_first else (dims[2], *dims[:2])
        self._grey = channels == 1
        height, width = settings.size or size
        self._size: tuple[int, int] | None = None
        if settings.fit != "scale":
            if not (isinstance(height, int) and isinstance(width, int)):
                problem = f"input {self._spec} has no fixed size."
                raise ConfigError("data.image.size", None, problem, "set it to [height, width].")
            self._size = (width, height)
        for key, numbers in (("mean", settings.mean), ("std", settings.std)):
            if len(numbers) not in (1, 1 if self._grey else 3):
                problem = "it does not match the model's channels."
                raise ConfigError(
                    f"data.image.{key}", numbers, problem, "give one, or one for each."
                )
        if settings.resize is not None and settings.resize < min(self._size or [0]):
            problem = "it is smaller than the crop."
            raise ConfigError("data.image.resize", settings.resize, problem, "raise it.")

    def encode(self, item: Any, origin: str) -> Encoded:
        """`item` is a file's path or bytes, a Pillow image, or an array of RGB or grey pixels."""
        settings = self._settings
        image, placement = self._fit(_picture(item, origin).convert("L" if self._grey else "RGB"))
        pixels = np.atleast_3d(np.asarray(image))
        if settings.channels == "bgr":
            pixels = pixels[..., ::-1]
        if np.dtype(self._spec.dtype).kind == "f":
            pixels = (pixels / settings.divisor - settings.mean) / settings.std
        if self._channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return Encoded({self._spec.name: pixels[None].astype(self._spec.dtype)}, placement)

    def _fit(self, image: Image.Image) -> tuple[Image.Image, Placement]:
        settings, (width, height) = self._settings, self._resized(*image.size)
        size = self._size or (width, height)
        method = Image.Resampling[settings.interpolation.upper()]
        nearest = settings.centre == "nearest" or settings.fit == "letterbox"
        left, top = (
            round(margin / 2) if nearest else margin // 2
            for margin in (width - size[0], height - size[1])
        )
        x, y = image.width / width, image.height / height
        placement = Placement(image.size, size, (x, y), (left, top))
        if settings.fit == "letterbox":
            fitted = Image.new(image.mode, size, (settings.pad_value,) * len(image.getbands()))
            fitted.paste(image.resize((width, height), method), (-left, -top))
            return fitted, placement
        # Only the part that is kept is resampled: a sliver of an image would otherwise be huge.
        box = (
            left * x,
            top * y,
            min((left + size[0]) * x, image.width),
            min((top + size[1]) * y, image.height),
        )
        return image.resize(size, method, box), placement

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """The size of the whole image, before it is cropped or padded."""
        settings, size, side = self._settings, self._size, self._settings.resize or 0
        if size is None:
            return _scaled(width, height, side, settings.longest)
        if settings.fit == "stretch":
            return size
        if settings.fit == "stretch_crop":
            return max(side, size[0]), max(side, size[1])
        if settings.fit == "letterbox":
            scale = min(size[0] / width, size[1] / height)
            return max(round(width * scale), 1), max(round(height * scale), 1)
        scale = max(size[0] / width, size[1] / height, side / min(width, height))
        return max(int(width * scale + 1e-6), size[0]), max(int(height * scale + 1e-6), size[1])


def _scaled(width: int, height: int, side: float, longest: int | None) -> tuple[int, int]:
    """It rounds as Transformers does."""
    short, long = sorted((width, height))
    if longest and long / short * side > longest:
        side = longest * short / long
    if round(side) != short:
        short, long = max(round(side), 1), int(side * long / short)
    return (short, long) if width < height else (long, short)


def _eight_bits(grey: Array, origin: str) -> Array:
    """Floats and 32-bit integers do not say what white is, so their values have to."""
    low, high = grey.min(), grey.max()
    if grey.dtype.kind == "f" and 0 <= low <= high <= 1:
        return np.asarray(np.rint(grey * 255), np.uint8)
    if grey.itemsize > 2 and 0 <= low <= high <= 255 and (high > 2 or grey.dtype.kind != "f"):
        return np.asarray(np.rint(grey), np.uint8)
    if grey.dtype.kind != "f" and 0 <= low <= high < 1 << 16:
        return np.asarray(grey >> 8, np.uint8)
    raise PlanforgeError(
        f"{origin}: the image's values run from {low} to {high}, so it is not clear what white "
        "is. Scale it to run from 0 to 1, or save the model's inputs as .npz."
    )


def _picture(item: Any, origin: str) -> Image.Image:
    if isinstance(item, (str, os.PathLike, bytes)):
        image = _open(io.BytesIO(item) if isinstance(item, bytes) else Path(item), origin)
    elif isinstance(item, Image.Image):
        image = ImageOps.exif_transpose(item)
    elif isinstance(item, np.ndarray) and _holds_pixels(item):
        image = Image.fromarray(item)
    else:
        raise PlanforgeError(
            f"{origin} is {described(item)}, but the model takes images. Pass a file's path or "
            "bytes, a Pillow image, or a uint8 array of [height, width, 3]."
        )
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to black or white
        image = Image.fromarray(_eight_bits(np.asarray(image), origin))
    if image.has_transparency_data:  # the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _holds_pixels(array: Array) -> bool:
    is_shaped = array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))
    return array.dtype == np.uint8 and array.size > 0 and is_shaped


def _open(source: Path | io.BytesIO, origin: str) -> Image.Image:
    try:
        with warnings.catch_warnings(), Image.open(source, formats=_FORMATS) as file:
            warnings.simplefilter("ignore")
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels, which is the limit")
            return ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        named = f"the image {source}" if isinstance(source, Path) else "the image"
        raise PlanforgeError(
            f"{origin}: {named} cannot be read: {error}. Mend or remove it."
        ) from None
