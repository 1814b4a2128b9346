from dataclasses import dataclass, field
from typing import Literal

from planforge.processing.settings import DetectionSettings as DetectionSettings

LOSSES = ("l0", "l1", "l2", "lInf", "cosine", "relative", "median_relative", "mismatch")
DETECTORS = ("detection", "map")  # the tasks that read a list of boxes


@dataclass(frozen=True)
class CheckSettings:
    metric: str | None = None
    """What is measured. It defaults to the check's name."""
    limit: float | None = None
    """For a loss, the most that is allowed. For a task, the share of FP32's score to keep."""
    output: str | None = None
    """The output to check. It defaults to every output that the metric suits."""
    floor: float | None = None
    """For a task, the least score, whatever FP32's is."""
    slice: str | None = None
    """The part of each sample's output to check, as NumPy writes it, such as `..., 4:`."""
    axis: int | None = None
    """The axis of the classes, the features or a box's numbers. The batch axis counts as 0."""
    atol: float = 1e-5
    """The absolute tolerance of `l0`."""
    rtol: float = 1e-5
    """The relative tolerance of `l0`."""
    k: int = 1
    """The k of `top_k`."""
    pooling: Literal["mean", "first", "last", "none"] = "mean"
    """How `embedding` pools the real tokens of a sequence. `none` judges each token."""
    function: str | None = None
    """For `custom`: `package.module:name` of `f(outputs, labels)`. Higher scores are better."""
    end: str = "end_logits"
    """For `answers`: the output that scores an answer's last token. `output` scores its first."""
    names: tuple[str, ...] = ()
    """Each class's tag for `entities`, such as `B-PER`, or its letters for `wer`."""
    blank: int = 0
    """For `wer`: the class that stands for no letter."""
    activation: Literal["none", "sigmoid"] = "none"
    """For `scores`: what `predict` applies to the output."""
    detection: DetectionSettings = field(default_factory=DetectionSettings)


@dataclass(frozen=True)
class GateSettings:
    checks: dict[str, CheckSettings] = field(default_factory=dict)
    """Checks by name. What none of them covers gets the default check."""
    strict: bool = False
    """Task checks must read `proven` on the acceptance set, not just `not refuted`."""
    min_samples: int | None = None
    """The fewest distinct acceptance samples on which an engine below FP16 may ship."""

    def code(self) -> dict[str, str]:
        """Config key -> import path."""
        return {
            f"gate.checks.{n}.function": c.function for n, c in self.checks.items() if c.function
        }
