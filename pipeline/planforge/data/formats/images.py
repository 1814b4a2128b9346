"""Image files to a model's input."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from planforge.data.sample import Row, Sample
from planforge.data.settings import ImageSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.shapes.signature import Signature

MAX_PIXELS = 64_000_000
# Not whatever Pillow can open: some of its formats start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


class ImageEncoder:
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
        if settings.resize is not None and settings.resize < min(self._size):
            problem = "it is smaller than the crop."
            raise ConfigError("data.image.resize", settings.resize, problem, "raise it.")

    def encode(self, row: Row, path: Path) -> Sample:
        settings = self._settings
        image = self._fit(_open(path, row.origin).convert("L" if self._grey else "RGB"))
        pixels = np.atleast_3d(np.asarray(image))
        if settings.channels == "bgr":
            pixels = pixels[..., ::-1]
        if np.dtype(self._spec.dtype).kind == "f":
            pixels = (pixels / settings.divisor - settings.mean) / settings.std
        if self._channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return Sample({self._spec.name: pixels[None]}, (row,), (self._spec.name,))

    def _fit(self, image: Image.Image) -> Image.Image:
        settings, size = self._settings, self._size
        method = Image.Resampling[settings.interpolation.upper()]
        if settings.fit == "stretch":
            return image.resize(size, method)
        if settings.fit == "letterbox":
            return ImageOps.pad(image, size, method, (settings.pad_value,) * len(image.getbands()))
        scale = max(size[0] / image.width, size[1] / image.height)
        scale = max(scale, (settings.resize or 0) / min(image.size))
        width, height = (
            max(int(n * scale + 1e-6), least) for n, least in zip(image.size, size, strict=True)
        )
        left, top = (width - size[0]) // 2, (height - size[1]) // 2
        # Only the part that is kept is resampled: a sliver of an image would otherwise be huge.
        x, y = image.width / width, image.height / height
        box = (
            left * x,
            top * y,
            min((left + size[0]) * x, image.width),
            min((top + size[1]) * y, image.height),
        )
        return image.resize(size, method, box)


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


def _open(path: Path, origin: str) -> Image.Image:
    try:
        with warnings.catch_warnings(), Image.open(path, formats=_FORMATS) as file:
            warnings.simplefilter("ignore")
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels, which is the limit")
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PlanforgeError(
            f"{origin}: the image {path} cannot be read: {error}. Mend or remove it."
        ) from None
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to black or white
        image = Image.fromarray(_eight_bits(np.asarray(image), origin))
    if image.has_transparency_data:  # the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
