"""Which checks apply to which output: the user's, and defaults for the elements that they leave."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np

from planforge.accuracy.score import Check, Task
from planforge.accuracy.settings import DETECTORS, CheckSettings, DetectionSettings, GateSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.accuracy.written_checks import named_checks as named_checks
from planforge.data.batches.layout import Layout
from planforge.errors import ConfigError, choices
from planforge.processing import box_layouts
from planforge.shapes.signature import Signature, TensorSpec

RELATIVE_LIMIT = 0.01


def parts_of(settings: CheckSettings) -> list[tuple[str, str | None]]:
    """Each output that a check names, with the slice of it that the check reads."""
    named = TASKS.get(str(settings.metric), Task).parts(settings)
    return [(output, text) for output, text in named if output]


def _is_float(spec: TensorSpec) -> bool:
    return np.dtype(spec.dtype).kind == "f"


def expand(
    settings: GateSettings, signature: Signature, layout: Layout, class_outputs: Collection[str]
) -> list[Check]:
    written = named_checks(settings)
    checks = [c for name, one in written.items() for c in _bind(name, one, signature, layout)]

    def add(check: Check) -> None:
        """Results are told apart by name, so a default gives way to the user's."""
        while any(
            (c.name, c.settings.output) == (check.name, check.settings.output) for c in checks
        ):
            check = replace(check, name=f"default {check.name}")
        checks.append(check)

    def is_open(spec: TensorSpec) -> bool:
        tasks = [check for check in checks if check.settings.metric in TASKS]
        return _is_float(spec) and not _slices(tasks, spec) and all(_slices(checks, spec))

    for metric, task in TASKS.items():
        for found in task.recognise(list(filter(is_open, signature.outputs)), class_outputs):
            add(next(_bind(metric, replace(found, metric=metric), signature, layout)))
    chosen = list(checks)
    for spec in signature.outputs:
        for check in (*_drifts(chosen, spec), *_rest(chosen, spec)):
            add(check)
    return checks


def _slices(checks: Sequence[Check], spec: TensorSpec) -> tuple[str, ...]:
    """What each of the checks reads of an output. An empty text is all of it."""
    return tuple(
        text or ""
        for check in checks
        for output, text in parts_of(check.settings) or [(spec.name, check.settings.slice)]
        if output == spec.name
    )


def _rest(checks: Sequence[Check], spec: TensorSpec) -> Iterator[Check]:
    if all(covered := _slices(checks, spec)):
        metric, limit = ("relative", RELATIVE_LIMIT) if _is_float(spec) else ("mismatch", 0.0)
        yield Check(metric, CheckSettings(metric, limit, spec.name), outside=covered)


def _drifts(checks: Sequence[Check], spec: TensorSpec) -> Iterator[Check]:
    """A task's score can hide broken values, such as logits that are all twice too large."""
    tasks = [check for check in checks if check.settings.metric in TASKS]
    detectors = [check for check in tasks if check.settings.metric in DETECTORS]
    drifts = [
        replace(check, settings=replace(check.settings, metric="detection"))
        for check in detectors
        if check.settings.output == spec.name
    ][:1]
    if scored := _slices([check for check in tasks if check not in detectors], spec):
        settings = CheckSettings("relative" if _is_float(spec) else "mismatch", None, spec.name)
        drifts.append(Check("", settings, inside=scored if all(scored) else ()))
    # The user's own limit on the same measure stands in for the default one.
    own = {c.settings.metric for c in checks if parts_of(c.settings) == [(spec.name, None)]}
    for check in drifts:
        if not own & {"relative", "mismatch"}:
            yield replace(check, name="drift", drift="worst")
        if not own & {"relative", "mismatch", "median_relative"}:
            yield replace(check, name="median_drift", drift="median")


def _bind(name: str, check: CheckSettings, signature: Signature, layout: Layout) -> Iterator[Check]:
    """One check for each output that it applies to."""
    specs, key = {spec.name: spec for spec in signature.outputs}, f"gate.checks.{name}"
    if check.metric in DETECTORS:
        check = _in_known_layout(check, signature)
        check = replace(check, output=check.detection.boxes)
    for output, _ in parts_of(check):
        if output not in specs:
            key += (
                ".detection"
                if check.metric in DETECTORS
                else ".output"
                if output == check.output
                else ".end"
            )
            raise ConfigError(key, output, "the model has no such output.", choices(output, specs))
    if check.metric == "custom":
        yield Check(name, check)
        return
    suited = [n for n, spec in specs.items() if _is_float(spec) != (check.metric == "mismatch")]
    suited = [check.output] if check.output else suited
    if not suited or (check.metric in TASKS and len(suited) > 1):
        problem = "several outputs could be meant." if suited else "no output suits this metric."
        raise ConfigError(f"{key}.output", None, problem, choices("", specs))
    for output in suited:
        bound = replace(check, output=output, axis=_from_end(key, check.axis, specs[output]))
        yield Check(name, bound, positions=_positions(specs[output], signature, layout))


def _in_known_layout(check: CheckSettings, signature: Signature) -> CheckSettings:
    """A check that names no outputs gets a known detector's settings, under those that it has."""
    usual, own = asdict(DetectionSettings()), asdict(check.detection)
    known = box_layouts.recognise(signature)
    is_named = own["boxes"] != usual["boxes"] or own["boxes"] in (s.name for s in signature.outputs)
    if is_named or known is None:
        return check
    written = {key: value for key, value in own.items() if value != usual[key]}
    axis = known.axis if check.axis is None else check.axis
    return replace(check, detection=replace(known.settings, **written), axis=axis)


def _from_end(key: str, axis: int | None, spec: TensorSpec) -> int | None:
    rank = len(spec.dims)
    if axis is None or (spec.shape is None and axis < 0):
        return axis
    if not -rank <= axis < rank:
        problem = f"the output is {spec}." if rank else "the model declares no such axis."
        raise ConfigError(f"{key}.axis", axis, problem, "name one of its axes; -1 is the last.")
    return axis % rank - rank


def _positions(spec: TensorSpec, signature: Signature, layout: Layout) -> tuple[int, ...]:
    """The axes that follow an input's size, vary beside a fixed one, or run over the tokens."""
    dims = {axis - len(spec.dims): dim for axis, dim in enumerate(spec.dims) if axis}
    given = {dim for one in signature.inputs for dim in one.dims if isinstance(dim, str)}
    tokens = [one.dims for one in signature.inputs if not _is_float(one)]
    found = {axis for axis, dim in dims.items() if dim in given}
    if len(dims) > 1 and (spec.name in layout.sequence_outputs or spec.dims[:2] in tokens):
        found.add(min(dims))
    if any(isinstance(dim, int) and dim > 1 for axis, dim in dims.items() if axis not in found):
        found |= {axis for axis, dim in dims.items() if isinstance(dim, str)}
    return tuple(sorted(found)) if len(found) < len(dims) else ()
