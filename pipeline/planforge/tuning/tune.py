"""A search: from an exported graph to a ranked shortlist of engines."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from planforge.accuracy.verdicts import closest_miss
from planforge.errors import PlanforgeError
from planforge.precision.sensitivity.ladder import Ladder
from planforge.routes.route import Route
from planforge.search import strategies
from planforge.search.strategy import Search
from planforge.tuning import advice, second_builds, shortlist
from planforge.tuning.context import Context, Job
from planforge.tuning.drafting import Drafting
from planforge.tuning.lazy_ladders import LazyLadders
from planforge.tuning.loop import DEFAULT, Loop
from planforge.tuning.order import Order
from planforge.tuning.trials.draft_builds import DraftBuilds
from planforge.tuning.trials.results import Shortlist, read_trials


def search(context: Context, strategy: str, first: Sequence[Route] = ()) -> Shortlist:
    job, settings = context.job, context.job.settings
    ladders, warm_start = LazyLadders(context, strategy == "auto"), [*first, *_warm_start(job)]

    def start() -> Search:
        trials = settings.budget.trials
        return strategies.start(strategy, ladders.space, settings.seed, trials, warm_start)

    engines = context.engines(ladders.widest)
    with context.loop(engines) as loop:
        loop.space = ladders.space
        Order(loop, ladders, start, _drafting(loop, job)).run(guess_first=strategy == "auto")
        second_builds.repeat_crowded(loop)
        second_builds.keep_the_best_build(loop)
        finalists = shortlist.built_finalists(loop)
        if not finalists:
            raise PlanforgeError(_why_nothing_passed(loop, context.ladders))
        result = shortlist.write_shortlist(loop, finalists, context, ladders.notes)
    engines.keep_only([DEFAULT, *loop.plain_routes, *finalists], graphs=())
    return result


def _drafting(loop: Loop, job: Job) -> Drafting | None:
    if (width := job.settings.builds_at_once) == 1:
        return None
    new_worker = functools.partial(job.target.host.worker, job.settings.deadline_seconds)
    return Drafting(loop, DraftBuilds(loop.runner, width, new_worker))


def _warm_start(job: Job) -> list[Route]:
    log = job.settings.local_files().get("tune.warm_start")
    passed = [t for t in (read_trials(job.locate(log)) if log else ()) if t.status == "passed"]
    return [Route(trial.route) for trial in sorted(passed, key=lambda t: t.latency_ms or 0)]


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
            route, ladders, trial.gates
        )
        if hint := advice.for_corners(trial.gates, loop.runner.corners):
            detail += f"\n{hint}"
    return f"no route passed ({counts}), so nothing is released. {detail}"
