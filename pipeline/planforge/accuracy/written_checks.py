"""The checks as the user wrote them. Each key is one that its metric reads, or is refused."""

import dataclasses
import math
from dataclasses import replace

from planforge import user_code
from planforge.accuracy.settings import DETECTORS, LOSSES, CheckSettings, GateSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.errors import ConfigError, choices
from planforge.processing.slicing import parse_slice

_SPELLINGS = {name.lower(): name for name in (*LOSSES, *TASKS)} | {"cos": "cosine"}
_READS = {
    **dict.fromkeys(LOSSES, ("slice",)),
    "l0": ("slice", "atol", "rtol"),
    **{metric: ("floor", *task.reads) for metric, task in TASKS.items()},
}


def named_checks(settings: GateSettings) -> dict[str, CheckSettings]:
    """The checks, each with its metric in the canonical spelling."""
    if (settings.min_samples or 0) < 0:
        raise ConfigError(
            "gate.min_samples", settings.min_samples, "it is negative.", "use 0 or more."
        )
    return {name: _accepted(name, check) for name, check in settings.checks.items()}


def _accepted(name: str, check: CheckSettings) -> CheckSettings:
    key, written = f"gate.checks.{name}", check.metric or ("custom" if check.function else name)
    metric = _SPELLINGS.get(written.lower())
    if metric is None:
        raise ConfigError(
            f"{key}.metric", written, "there is no such metric.", choices(written, _READS)
        )
    check = replace(check, metric=metric)
    _refuse_unread(key, check)
    _check_numbers(key, check)
    if metric == "custom":
        user_code.check(f"{key}.function", check.function)
    parse_slice(f"{key}.slice", check.slice)
    for part in ("boxes", "scores", "classes"):
        text = getattr(check.detection, f"{part}_slice")
        parse_slice(f"{key}.detection.{part}_slice", text)
        if text and not getattr(check.detection, part):
            problem, fix = f"`{part}_slice` is set.", "name the output that it is a part of."
            raise ConfigError(f"{key}.detection.{part}", None, problem, fix)
    if metric in DETECTORS and check.output not in (None, check.detection.boxes):
        fix = "name the outputs in `detection.boxes` and `detection.scores`."
        raise ConfigError(f"{key}.output", check.output, "detection reads several outputs.", fix)
    return check


def _refuse_unread(key: str, check: CheckSettings) -> None:
    read = ("metric", "output", "limit", *_READS[str(check.metric)])
    for name in (field.name for field in dataclasses.fields(check)):
        value = getattr(check, name)
        if name not in read and value != getattr(CheckSettings(), name):
            readers = ", ".join(metric for metric, keys in _READS.items() if name in keys)
            fix = f"remove it, or use a metric that reads it: {readers}."
            shown = "..." if name == "detection" else value
            raise ConfigError(f"{key}.{name}", shown, f"{check.metric} has no {name}.", fix)


def _check_numbers(key: str, check: CheckSettings) -> None:
    def demand(name: str, value: float | None, low: float, high: float, fix: str) -> None:
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            raise ConfigError(f"{key}.{name}", value, "it is out of range.", fix)

    in_own_unit = check.metric in TASKS and TASKS[check.metric].limit is None
    if in_own_unit and check.limit is not None:
        problem, fix = f"FP32 has no {check.metric} to keep a share of.", "set `floor` instead."
        raise ConfigError(f"{key}.limit", check.limit, problem, fix)
    if check.metric in TASKS:
        fix = "give the share of FP32's score to keep, from 0.5 to 1, such as 0.99."
        demand("limit", check.limit, 0.5, 1, fix)
    elif check.limit is None or not 0 <= check.limit < math.inf:
        problem = "the check needs a limit of 0 or more."
        raise ConfigError(f"{key}.limit", check.limit, problem, "give the largest loss allowed.")
    low, high = (-math.inf, math.inf) if check.metric == "custom" or in_own_unit else (0, 1)
    demand("floor", check.floor, low, high, "give the least score, such as 0.9.")
    demand("k", check.k, 1, math.inf, "use 1 or more.")
    demand("atol", check.atol, 0, math.inf, "use 0 or more.")
    demand("rtol", check.rtol, 0, math.inf, "use 0 or more.")
    found = check.detection
    demand("detection.iou", found.iou, 1e-9, 1, "use more than 0 and at most 1.")
    demand("detection.nms", found.nms, 0, 1, "give an overlap from 0 to 1, such as 0.7.")
    highest = math.inf if found.activation == "none" else 1
    demand("detection.threshold", found.threshold, 0, highest, "give a probability, such as 0.5.")
