"""Measurements of accuracy. They are stored; verdicts are derived from them and the limits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from planforge.accuracy import intervals
from planforge.accuracy.settings import CheckSettings
from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.processing import slicing
from planforge.runtime.manifest import GateResult
from planforge.shapes.signature import Signature, TensorSpec

NO_LABELS = "FP32's answers stand in for labels"
POOLED = "the tokens are pooled first"


class Unsound(PlanforgeError):
    """An output that no metric should be asked about."""

    def __init__(self, output: str, problem: str) -> None:
        super().__init__(problem)
        self.output = output


@dataclass(frozen=True)
class Check:
    """A check that is bound to one output, or for `custom` to all."""

    name: str
    settings: CheckSettings  # its `axis` counts from the end
    # A drift bounds the values that a task has scored. The precision decides its limit.
    drift: Literal["worst", "median"] | None = None
    inside: tuple[str, ...] = ()  # if there are any, only these slices are compared
    outside: tuple[str, ...] = ()  # slices that other checks cover
    # The axes, from the end, that are known to run over tokens, pixels or detections.
    positions: tuple[int, ...] = ()
    least_scale: float = 0.0  # a drift is measured against at least this size of the reference


@dataclass(frozen=True)
class Score:
    check: str
    metric: str
    output: str
    value: float | None  # None if it could not be measured; `note` then says why
    samples: int  # copies count once
    note: str = ""
    interval: tuple[float, ...] | None = None  # one-sided 95% bounds, paired with the reference
    reference: float | None = None  # FP32's score, where that is not 1 by definition
    scale: float = 0.0  # of a relative error: the size of a typical sample's reference


@dataclass(frozen=True)
class Pair:
    """One sample's outputs from the engine and from the reference, without padding."""

    row: Row
    content: str  # equal for copies
    actual: Arrays
    expected: Arrays


class Scorer:
    """Takes the samples one at a time, and keeps only what it needs of them."""

    def __init__(self, bound: Check, risk: float = intervals.RISK) -> None:
        self.bound, self.name, self.check, self.risk = bound, bound.name, bound.settings, risk
        self.key = f"gate.checks.{self.name}"
        self.output = self.check.output or ""

    def add(self, pair: Pair) -> None:
        raise NotImplementedError

    def part(self, values: Array) -> Array:
        return slicing.cut(f"{self.key}.slice", values, self.check.slice)

    def scores(self) -> list[Score]:
        raise NotImplementedError


class Task(Scorer):
    """A subclass in any module of `tasks` becomes a metric. Its docstring says what it scores.

    It is given each distinct sample once.
    """

    metric: ClassVar[str]
    # By default, the share of FP32's score that an engine must keep. None if a share means nothing.
    limit: ClassVar[float | None]
    labelled_limit: ClassVar[float | None] = None  # in its place, where there are labels
    floor: ClassVar[float | None] = None  # by default, the least score
    # Cut or stretched to a profile's corner, a sample is nonsense that the model is unsure of.
    unsure_at_corners: ClassVar[bool] = False
    answer: ClassVar[str | None] = None  # how `predict` reads the outputs: a key of READERS
    reads: ClassVar[tuple[str, ...]] = ("slice",)  # besides `output`, `limit` and `floor`

    @staticmethod
    def recognise(outputs: Sequence[TensorSpec], labelled: Collection[str]) -> list[CheckSettings]:
        """A check for each of these outputs that is beyond doubt this task's.

        `labelled` are those whose largest value tends to be at the sample's label.
        """
        return []

    @staticmethod
    def propose(signature: Signature) -> list[CheckSettings]:
        """The checks that `init` writes where there is no doubt. No project gets them unasked."""
        return []

    @staticmethod
    def suits(signature: Signature) -> bool:
        """Whether `init` names this task among the likely ones."""
        return False

    @staticmethod
    def allowed_error(result: GateResult) -> float:
        """The relative error of a pooled vector that this result's limit allows any one sample."""
        return 0.0

    @staticmethod
    def parts(settings: CheckSettings) -> Sequence[tuple[str | None, str | None]]:
        """Each output that the check reads, with its slice."""
        return [(settings.output, settings.slice)]

    def resampled(
        self,
        both: Callable[[Array], tuple[float, float]],
        count: int,
        is_labelled: bool,
        note: str = "",
        metric: str = "",
    ) -> Score:
        """`both` gives the engine's score and FP32's on the samples at some positions."""
        value, reference = map(float, both(np.arange(count)))
        bounds = intervals.by_bootstrap(
            lambda chosen: float(np.subtract(*both(chosen))), count, reference, self.risk
        )
        known = reference if is_labelled else None
        return Score(
            self.name, metric or self.metric, self.output, value, count, note, bounds, known
        )

    def add(self, pair: Pair) -> None:
        if self.output in pair.expected:
            self._rank = pair.expected[self.output].ndim
            sides = (pair.actual[self.output], pair.expected[self.output])
            self._add(pair.row, *map(self.part, sides))

    def _add(self, row: Row, actual: Array, expected: Array) -> None:
        raise NotImplementedError

    def possible_axes(self, part: Array) -> list[int]:
        """The axes of a sample's `part` that could hold its classes or features."""
        axes = slicing.axes_left(self._rank, self.check.slice)
        if self.check.axis is None:
            if part.ndim == 1:
                return [0]
            free = [index for index, axis in enumerate(axes) if axis not in self.bound.positions]
            return [i for i in free if part.shape[i] > 1 or i == part.ndim - 1] or free[-1:]
        if self.check.axis not in axes:
            problem = "it is the batch axis, or one that `slice` drops."
            fix = "count the batch axis as 0, so that the channels of an image are 1."
            raise ConfigError(f"{self.key}.axis", self.check.axis, problem, fix)
        return [axes.index(self.check.axis)]

    def ask_for_axis(self, part: Array, held: str) -> ConfigError:
        problem = (
            f"a sample of {self.output!r} is {list(part.shape)}, so it is not certain which axis "
            f"holds the {held}."
        )
        fix = f"set it to 1 for [batch, {held}, ...], or to -1 for [batch, ..., {held}]."
        return ConfigError(f"{self.key}.axis", None, problem, fix)


def takes_tokens(signature: Signature) -> bool:
    return any(len(spec.dims) == 2 and "int" in spec.dtype for spec in signature.inputs)


def takes_image(signature: Signature) -> bool:
    return any(len(spec.dims) == 4 for spec in signature.inputs)
