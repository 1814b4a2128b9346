"""A search: from an exported graph to a ranked shortlist of engines."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from planforge.accuracy.verdicts import closest_miss
from planforge.backends import hardware
from planforge.errors import PlanforgeError
from planforge.precision.sensitivity.ladder import Ladder
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import strategies
from planforge.tuning import advice, rung_screening, shortlist
from planforge.tuning.context import Context, Job
from planforge.tuning.loop import DEFAULT, Loop
from planforge.tuning.trials.results import Shortlist, read_trials


def search(context: Context, strategy: str, first: Sequence[Route] = ()) -> Shortlist:
    job, settings, space = context.job, context.job.settings, _space(context)
    warm_start = [*first, *_warm_start(job)]
    start = functools.partial(
        strategies.start, strategy, space, settings.seed, settings.budget.trials, warm_start
    )
    engines = context.engines(space)
    _warn_if_shared(job, ours=0)
    with context.loop(engines) as loop:
        loop.run(start)
        finalists = shortlist.built_finalists(loop)
        if not finalists:
            raise PlanforgeError(_why_nothing_passed(loop, context.writer.ladders))
        _warn_if_shared(job, ours=1)
        result = shortlist.write_shortlist(
            loop, finalists, job.target, job.folder, context.provenance
        )
    engines.keep_only([DEFAULT, *finalists], graphs=())
    return result


def _space(context: Context) -> Space:
    target, writer, note = context.job.target, context.writer, context.job.progress.note
    traits = context.job.export.facts().traits_with(writer.fixed_dims)
    ladders, first_rungs = dict(writer.ladders), {}
    precisions = target.resolve_space(traits, ladders).axes["precision"].values
    for precision in precisions if target.host.info.dialect.compiles else ():
        if precision not in ladders:
            continue
        rung = rung_screening.first_passing_rung(writer, precision, context.gate, context.batches)
        first_rungs[precision] = len(ladders[precision].rungs) - 1 if rung is None else rung
        if rung is not None:
            note(f"{precision}: rung {rung} is the first to pass in simulation")
        elif precision not in ("fp16", precisions[0]):
            del ladders[precision]
            note(f"{precision} is not built: in simulation no rung passes")
    space = target.resolve_space(traits, ladders, first_rungs)
    for text in space.notes:
        note(text)
    return space


def _warm_start(job: Job) -> list[Route]:
    log = job.settings.local_files().get("tune.warm_start")
    passed = [t for t in (read_trials(job.locate(log)) if log else ()) if t.status == "passed"]
    return [Route(trial.route) for trial in sorted(passed, key=lambda t: t.latency_ms or 0)]


def _warn_if_shared(job: Job, ours: int) -> None:
    host = job.target.host
    is_here = not host.command and job.settings.executor == "local"
    for device in host.devices if is_here and host.info.platform.compute_capability else ():
        if (others := hardware.gpu_processes(device) - ours) > 0:
            job.progress.note(
                f"warning: {others} other process(es) are using GPU {device}. Unless they are "
                "planforge's, which take turns, timings may be off and a slower route may win"
            )


def _why_nothing_passed(loop: Loop, ladders: Mapping[str, Ladder]) -> str:
    tried = {route: trial for route, trial in loop.trials.items() if loop.space.allows(route)}
    counts = ", ".join(f"{n} {s}" for s, n in Counter(t.status for t in tried.values()).items())
    closest = closest_miss(t.gates if t.status == "inaccurate" else () for t in tried.values())
    route, trial = list(tried.items())[closest or 0]
    if closest is None:
        detail = f"Route `{route!r}`: {trial.message}"
        detail += f"\nLogs are in {loop.runner.logs}." if loop.runner.logs.exists() else ""
    else:
        detail = f"The closest miss was `{route!r}`: {trial.message}.\n" + advice.fix_for(
            route, ladders
        )
    return f"no route passed ({counts}), so nothing is released. {detail}"
