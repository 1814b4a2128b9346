"""Which checks apply to which output: the user's, and defaults for the outputs that they leave."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from planforge import user_code
from planforge.accuracy.settings import LOSSES, CheckSettings, GateSettings, parse_slice
from planforge.accuracy.tasks.registry import TASKS
from planforge.errors import ConfigError, choices
from planforge.shapes.signature import Signature, TensorSpec

RELATIVE_LIMIT = 0.01
# A task score can hide broken values, such as logits that are all twice too large. So the default
# classification gate also bounds the median error, and the worst one by the graph's precision.
MEDIAN_DRIFT_LIMIT = 0.35
_SPELLINGS = {name.lower(): name for name in (*LOSSES, *TASKS)} | {"cos": "cosine"}


@dataclass(frozen=True)
class Check:
    name: str
    # A loss without a limit is measured, but only to size the corner checks.
    settings: CheckSettings
    by_precision: bool = False  # the limit is the precision's `drift_limit`

    @property
    def outputs(self) -> tuple[str, ...]:
        found = self.settings.detection
        named = (found.boxes, found.scores, found.classes, found.count)
        return tuple(
            filter(None, named if self.settings.metric == "detection" else [self.settings.output])
        )


def _is_float(spec: TensorSpec) -> bool:
    return np.dtype(spec.dtype).kind == "f"


def expand(
    settings: GateSettings, signature: Signature, class_outputs: Collection[str]
) -> list[Check]:
    checks = [
        c for name, one in named_checks(settings).items() for c in _bind(name, one, signature)
    ]
    whole_model = any(check.settings.metric == "custom" and not check.outputs for check in checks)
    # A check on a slice says nothing about the rest of its output.
    covered = {
        o for c in checks for o in c.outputs if not c.settings.slice or c.settings.metric in TASKS
    }
    sliced = [c.outputs for c in checks if c.settings.slice]
    covered |= {outputs[0] for outputs in sliced if outputs and sliced.count(outputs) > 1}
    left = [] if whole_model else [spec for spec in signature.outputs if spec.name not in covered]
    for metric, task in TASKS.items():
        for found in task.recognise([spec for spec in left if _is_float(spec)], class_outputs):
            bound = next(_bind(metric, replace(found, metric=metric, limit=task.limit), signature))
            checks += [bound, *(_drift(found.output) if found.output else ())]
            left = [spec for spec in left if spec.name not in bound.outputs]
    for spec in left:
        metric, limit = ("relative", RELATIVE_LIMIT) if _is_float(spec) else ("mismatch", 0.0)
        checks.append(Check(metric, CheckSettings(metric, limit, spec.name)))
    tasks = [check for check in checks if check.settings.metric in TASKS.keys() - {"detection"}]
    drifting = {check.settings.output for check in checks if check.name == "drift"}
    for spec in signature.outputs:
        if spec.name not in drifting and any(c.outputs in ((), (spec.name,)) for c in tasks):
            checks.append(Check("drift", CheckSettings("relative", None, spec.name)))
    return checks


def _bind(name: str, check: CheckSettings, signature: Signature) -> Iterator[Check]:
    """One check for each output that it applies to."""
    names, key = [spec.name for spec in signature.outputs], f"gate.checks.{name}"
    if check.metric == "detection":
        key, check = f"{key}.detection", replace(check, output=check.detection.boxes)
    for output in Check(name, check).outputs:
        if output not in names:
            key += "" if check.metric == "detection" else ".output"
            raise ConfigError(key, output, "the model has no such output.", choices(output, names))
    if check.output or check.metric == "custom":
        yield Check(name, check)
        return
    suited = [s.name for s in signature.outputs if _is_float(s) != (check.metric == "mismatch")]
    if not suited or (check.metric in TASKS and len(suited) > 1):
        problem = "several outputs could be meant." if suited else "no output suits this metric."
        raise ConfigError(f"{key}.output", None, problem, choices("", names))
    yield from (Check(name, replace(check, output=output)) for output in suited)


def _drift(output: str) -> Iterator[Check]:
    yield Check("drift", CheckSettings("relative", None, output), by_precision=True)
    yield Check("median_drift", CheckSettings("median_relative", MEDIAN_DRIFT_LIMIT, output))


def named_checks(settings: GateSettings) -> dict[str, CheckSettings]:
    """The checks, each with its metric in the canonical spelling and with a limit."""
    return {name: _completed(name, check) for name, check in settings.checks.items()}


def _completed(name: str, check: CheckSettings) -> CheckSettings:
    key, written = f"gate.checks.{name}", check.metric or ("custom" if check.function else name)
    metric = _SPELLINGS.get(written.lower())
    if metric is None:
        fix = choices(written, (*LOSSES, *TASKS))
        raise ConfigError(f"{key}.metric", written, "there is no such metric.", fix)
    limit = check.limit
    if metric in LOSSES and (limit is None or limit < 0):
        problem = "the check needs a limit of 0 or more."
        raise ConfigError(f"{key}.limit", limit, problem, "give the largest loss allowed.")
    if metric in LOSSES and check.floor is not None:
        raise ConfigError(f"{key}.floor", check.floor, "a loss has no floor.", "use `limit`.")
    if metric in TASKS and limit is None and check.floor is None:
        limit = TASKS[metric].limit
    if metric in TASKS and limit is not None and not 0.5 <= limit <= 1:
        problem = "it is the share of FP32's score to keep."
        raise ConfigError(f"{key}.limit", limit, problem, "use 0.5 to 1, such as 0.99.")
    if check.k < 1:
        raise ConfigError(f"{key}.k", check.k, "it is not positive.", "use 1 or more.")
    if metric == "custom":
        user_code.check(f"{key}.function", check.function)
    for text in (check.slice, check.detection.boxes_slice, check.detection.scores_slice):
        parse_slice(key, text)
    return replace(check, metric=metric, limit=limit)
