"""The end of a search: the finalists ranked, and written out for validation."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planforge import progress
from planforge.errors import PlanforgeError
from planforge.io import digests, folders, records
from planforge.precision.sensitivity.ladder import write_ladders
from planforge.routes.route import Route
from planforge.runtime.manifest import Comparison
from planforge.search import selection
from planforge.search.comparison import speedup
from planforge.tuning import advice, noisy_engines, release_files, retiming
from planforge.tuning.context import Context
from planforge.tuning.loop import DEFAULT, Loop
from planforge.tuning.retiming import Retimed
from planforge.tuning.serving import side_by_side
from planforge.tuning.target import Target, TargetFolder
from planforge.tuning.trials.engines import EngineStore
from planforge.tuning.trials.results import EngineFiles, Finalist, Shortlist
from planforge.workers.client import Crashed, NodeLost


def _compared(loop: Loop) -> list[Route]:
    """The routes that the speed-ups are over, of those that have run."""
    tried = (route for route in (DEFAULT, loop.plain) if route is not None and route in loop.trials)
    return [route for route in tried if loop.trials[route].latency_ms]


def built_finalists(loop: Loop) -> list[Route]:
    """A finalist whose engine was deleted is built and measured again, which may unseat it."""

    def is_stale(route: Route) -> bool:
        built, trial = loop.engines.find(route), loop.trials[route]
        return trial.latency_ms is not None and (built is None or built.sha256 != trial.engine)

    while stale := [route for route in (*loop.finalists(), *_compared(loop)) if is_stale(route)]:
        loop.attempt(stale[0], in_full=True, again=True)
    return loop.finalists()


def write_shortlist(
    loop: Loop, finalists: list[Route], context: Context, notes: Sequence[str] = ()
) -> Shortlist:
    """A lost node, or one crash such as a dropped connection, starts the timing anew."""
    crashed = False
    while True:
        try:
            return _write(loop, finalists, context, notes)
        except NodeLost as error:
            loop.executor.lose(error)
        except Crashed as error:
            if crashed:
                raise
            crashed = True
            loop.progress.note(f"timing the finalists again, because {error}")


def _write(loop: Loop, finalists: list[Route], context: Context, notes: Sequence[str]) -> Shortlist:
    target, folder, template = context.job.target, context.job.folder, loop.runner.engines.template
    compared = _compared(loop)
    timed = list(dict.fromkeys([*finalists, *compared]))
    is_random = context.job.export.facts().random_nodes
    runner = noisy_engines.build(loop.runner, timed) if is_random else loop.runner
    if len(timed) > 1:
        loop.progress.note(f"timing {len(timed)} engines side by side")
    if runner.goal:
        result = side_by_side.retime_serving(loop, runner, timed)
        finalists = side_by_side.within_p99(finalists, result.serving)
    else:
        known = {route: loop.trials[route].latency_ms or 0 for route in timed}
        result = retiming.retime(runner, known, loop.settings.seed)
    ranked = selection.rank(
        _within_limit(loop, finalists, result), loop.space.baseline, result.rounds
    )
    workload = loop.runner.workload
    with folders.atomic(folder.finalists) as partial:
        default = release_files.layers(runner, DEFAULT) if DEFAULT in compared else []
        for route in progress.track(ranked, "profiling the finalists", len(ranked)):
            release_files.write(partial / _extras(route), runner, route, default, loop.compiles)
        shortlist = Shortlist(
            target.host.info.platform,
            target.options,
            _copy_plugins(template.plugins, partial),
            template.signature,
            template.profiles,
            result.latency_ms.get(DEFAULT),
            workload.metric,
            workload.samples_per_call,
            tuple(
                _finalist(loop, runner.engines, route, result, target, partial, folder)
                for route in ranked
            ),
            context.provenance,
            loop.spent_budget,
            (*notes, *context.notes),
            template.packing,
            loop.clock.wanted if loop.spent_budget == "tune.budget.seconds" else None,
            {name: advice.shapes_of(corner) for name, corner in context.corners.items()},
        )
        write_ladders(partial, context.ladders)
        records.write(partial / folder.shortlist.name, shortlist)
    return shortlist


def _extras(route: Route) -> str:
    return f"extras/{digests.of_value(route)[:16]}"


def _within_limit(loop: Loop, finalists: list[Route], result: Retimed) -> list[Route]:
    limit = loop.settings.limits.latency_ms
    within = [route for route in finalists if limit is None or result.latency_ms[route] <= limit]
    if not within:
        fastest = min(finalists, key=result.latency_ms.__getitem__)
        raise PlanforgeError(
            f"tune.limits.latency_ms is {limit:g}, but the fastest accurate route, `{fastest!r}`, "
            f"takes {result.latency_ms[fastest]:.4g} ms. Nothing is released.\n"
            "Fix: raise the limit, the budget or the size of the space."
        )
    return within


def _copy_engine(engines: EngineStore, route: Route, partial: Path) -> EngineFiles:
    built = engines.find(route)
    assert built
    files = EngineFiles(built.sha256[:16], built.sha256)
    if not (partial / files.folder).exists():
        folders.link_files(Path(engines.spec(route).folder), partial / files.folder)
    return files


def _finalist(
    loop: Loop,
    engines: EngineStore,
    route: Route,
    result: Retimed,
    target: Target,
    partial: Path,
    folder: TargetFolder,
) -> Finalist:
    """`engines` are those that ship."""
    built, spec, command = engines.find(route), engines.spec(route), None
    assert built
    shipped, searched = (_copy_engine(e, route, partial) for e in (engines, loop.engines))
    if loop.compiles:  # the graph is kept too, so that the runtime's own tool can build it again
        request = engines.request(route)
        graph = Path("graphs") / Path(request.graph).parent.name[:16]
        if not (partial / graph).exists():
            folders.link_files(Path(request.graph), partial / graph)
        portable = replace(request.engine, plugins=target.plugins)
        command = loop.runner.worker.command(
            replace(request, graph=(folder.finalists / graph).as_posix(), engine=portable)
        )
    share = dict(built.variant.precision_share)
    if (
        "fp32" in share
        and "tf32" in target.host.info.dialect.precisions
        and spec.knobs.get("tf32") != "off"
    ):
        share["tf32"] = share.pop("fp32")
    return Finalist(
        shipped.folder,
        shipped.sha256,
        _extras(route),
        engines.space.values(route),
        dict(route),
        result.latency_ms[route],
        speedup(result.rounds[DEFAULT], result.rounds[route]) if DEFAULT in result.rounds else None,
        share,
        built.variant.kept_high,
        command,
        _against_plain(loop, route, result),
        loop.trials[route].crowded,
        searched if searched != shipped else None,
        built.variant.workarounds,
        side_by_side.beside_plain(result.serving, route, loop.plain),
    )


def _against_plain(loop: Loop, route: Route, result: Retimed) -> Comparison | None:
    if (plain := loop.plain) is None:
        return None
    gain = speedup(result.rounds[plain], result.rounds[route])
    is_accurate = all(gate.passed for gate in loop.trials[plain].gates)
    return Comparison(dict(plain), result.latency_ms[plain], gain, is_accurate)


def _copy_plugins(paths: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    names = tuple(f"plugins/{Path(path).name}" for path in paths)
    if len(set(names)) < len(names):
        raise PlanforgeError("two of backend.plugins have the same file name. Rename one.")
    for path, name in zip(paths, names, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    return names
