"""Gates for models that give a value for each pixel."""

import math

import numpy as np

from planforge import losses
from planforge.accuracy import intervals, magnitudes
from planforge.accuracy.score import Check, Score, Task, takes_image
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array
from planforge.shapes.signature import Signature

_EXACT_DB = 100.0  # stands for infinity


class Segmentation(Task):
    """the mean over the classes of their pixels' intersection over union"""

    metric, limit, labelled_limit = "miou", 0.93, 0.99
    reads, answer = ("axis",), "mask"

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        maps = (s for s in signature.outputs if s.name == "logits" and len(s.dims) == 4)
        found = (s for s in maps if isinstance(s.dims[1], int) and s.dims[1] > 1)
        return [CheckSettings(output=s.name, axis=1) for s in found if takes_image(signature)]

    @staticmethod
    def suits(signature: Signature) -> bool:
        return takes_image(signature) and any(len(s.dims) == 4 for s in signature.outputs)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._pixels: list[Array] = []  # [side, intersection or union, class]
        self._is_labelled = False

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        from sklearn.metrics import multilabel_confusion_matrix

        if len(axes := self.possible_axes(expected)) != 1:
            raise self.ask_for_axis(expected, "classes")
        if (count := expected.shape[axes[0]]) < 2:
            problem, fix = "there is only one class.", "use `psnr` for a single map."
            raise ConfigError(f"{self.key}.metric", self.metric, problem, fix)
        masks = [values.argmax(axes[0]) for values in (actual, expected)]
        self._is_labelled = isinstance(row.label, list)
        labels = _at_size(row, masks[1].shape) if self._is_labelled else masks[1]
        known = (labels >= 0) & (labels < count)  # data sets mark the rest with 255 or -1
        pixels = np.zeros((2, 2, count))
        for side, mask in enumerate(masks if known.any() else ()):
            table = multilabel_confusion_matrix(labels[known], mask[known], labels=range(count))
            pixels[side] = table[:, 1, 1], table.sum((1, 2)) - table[:, 0, 0]
        self._pixels.append(pixels)

    def scores(self) -> list[Score]:
        pixels = np.array(self._pixels)
        if not pixels.any():
            note = "no pixel is labelled with one of the model's classes"
            return [Score(self.name, self.metric, self.output, None, len(pixels), note)]

        def miou(chosen: Array) -> tuple[float, float]:
            shared, either = pixels[chosen].sum(0).transpose(1, 0, 2)
            # A class of a few stray pixels would count as much as the road or the sky.
            met = either.max(0) > 1e-4 * either.sum(1).max()
            ours, theirs = (shared / np.maximum(either, 1))[:, met].sum(1) / max(met.sum(), 1)
            return ours, theirs

        return [self.resampled(miou, len(pixels), self._is_labelled)]


def _at_size(row: Row, shape: tuple[int, ...]) -> Array:
    """Many models give a map that is smaller than the image."""
    labels = np.asarray(row.label)
    if labels.ndim != len(shape) or labels.dtype.kind not in "biu":
        raise PlanforgeError(
            f"{row.origin} has a label of {labels.dtype}{list(labels.shape)}, but the model's map "
            f"is {list(shape)}. Give each pixel a class's number."
        )
    centres = ((np.arange(n) + 0.5) * have / n for n, have in zip(shape, labels.shape, strict=True))
    return np.asarray(labels[np.ix_(*(places.astype(int) for places in centres))], int)


class Psnr(Task):
    """the mean PSNR against FP32's image or depth map, whose range is the peak"""

    metric, limit, floor = "psnr", None, 30.0

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        named = (s for s in signature.outputs if s.name in ("predicted_depth", "reconstruction"))
        return [CheckSettings(output=spec.name) for spec in named]

    @staticmethod
    def suits(signature: Signature) -> bool:
        return takes_image(signature) and any(len(s.dims) in (3, 4) for s in signature.outputs)

    def __init__(self, bound: Check, risk: float) -> None:
        super().__init__(bound, risk)
        self._seen: list[tuple[float, str]] = []

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        actual, expected = magnitudes.widened(actual), magnitudes.widened(expected)
        if (huge := magnitudes.huge_values(expected)) is not None:  # they would be the peak
            actual, expected = actual[~huge], expected[~huge]
        peak = float(np.ptp(expected)) or float(np.abs(expected).max()) or 1.0
        error = max(losses.rms(actual - expected) / peak, 10 ** (-_EXACT_DB / 20))
        self._seen.append((-20 * math.log10(error), row.origin))

    def scores(self) -> list[Score]:
        values, (worst, origin) = np.array([value for value, _ in self._seen]), min(self._seen)
        count, mean = len(values), float(values.mean())
        bounds = intervals.by_bootstrap(lambda c: values[c].mean() - mean, count, mean, self.risk)
        return [
            Score(self.name, "psnr", self.output, mean, count, "", bounds),
            Score(self.name, "worst_psnr", self.output, worst, count, f"worst: {origin}"),
        ]
