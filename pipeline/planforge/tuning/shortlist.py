"""The end of a search: the finalists ranked, and written out for validation."""

import shutil
from dataclasses import replace
from pathlib import Path

from planforge.errors import PlanforgeError
from planforge.io import digests, folders, records
from planforge.routes.route import Route
from planforge.search import selection
from planforge.search.comparison import speedup
from planforge.tuning import release_files, retiming
from planforge.tuning.loop import DEFAULT, Loop
from planforge.tuning.retiming import Retimed
from planforge.tuning.target import Target, TargetFolder
from planforge.tuning.trials.results import Finalist, Shortlist
from planforge.workers.client import Crashed, NodeLost


def built_finalists(loop: Loop) -> list[Route]:
    """A finalist whose engine was deleted is built and measured again, which may unseat it."""

    def is_stale(route: Route) -> bool:
        built, trial = loop.engines.find(route), loop.trials[route]
        return trial.latency_ms is not None and (built is None or built.sha256 != trial.engine)

    while stale := [route for route in (*loop.finalists(), DEFAULT) if is_stale(route)]:
        loop.attempt(stale[0], in_full=True, again=True)
    return loop.finalists()


def write_shortlist(
    loop: Loop,
    finalists: list[Route],
    target: Target,
    folder: TargetFolder,
    provenance: dict[str, object],
) -> Shortlist:
    """A lost node, or one crash such as a dropped connection, starts the timing anew."""
    crashed = False
    while True:
        try:
            return _write(loop, finalists, target, folder, provenance)
        except NodeLost as error:
            loop.executor.lose(error)
        except Crashed as error:
            if crashed:
                raise
            crashed = True
            loop.progress.note(f"timing the finalists again, because {error}")


def _write(
    loop: Loop,
    finalists: list[Route],
    target: Target,
    folder: TargetFolder,
    provenance: dict[str, object],
) -> Shortlist:
    has_default, template = (
        DEFAULT in loop.trials and loop.trials[DEFAULT].latency_ms is not None,
        loop.runner.engines.template,
    )
    timed = list(dict.fromkeys([*finalists, DEFAULT] if has_default else finalists))
    if len(timed) > 1:
        loop.progress.note(f"timing {len(timed)} engines side by side")
    result = retiming.retime(loop.runner, timed, loop.settings.seed)
    ranked = selection.rank(
        _within_limit(loop, finalists, result), loop.space.baseline, result.rounds
    )
    workload = loop.runner.workload
    with folders.atomic(folder.finalists) as partial:
        default = release_files.layers(loop.runner, DEFAULT) if has_default else []
        for route in ranked:
            release_files.write(
                partial / _extras(route), loop.runner, route, default, loop.compiles
            )
        shortlist = Shortlist(
            target.host.info.platform,
            target.options,
            _copy_plugins(template.plugins, partial),
            template.signature,
            template.profiles,
            result.latency_ms.get(DEFAULT),
            workload.metric,
            workload.samples_per_call,
            tuple(_finalist(loop, route, result, target, partial, folder) for route in ranked),
            provenance,
        )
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


def _finalist(
    loop: Loop, route: Route, result: Retimed, target: Target, partial: Path, folder: TargetFolder
) -> Finalist:
    engines = loop.runner.engines
    built, spec = engines.find(route), engines.spec(route)
    assert built
    name, command = built.sha256[:16], None
    if not (partial / name).exists():
        folders.link_files(Path(spec.folder), partial / name)
    if loop.compiles:  # the graph is kept too, so that the runtime's own tool can build it again
        request = engines.request(route)
        graph = Path("graphs") / Path(request.graph).parent.name[:16]
        if not (partial / graph).exists():
            folders.link_files(Path(request.graph), partial / graph)
        portable = replace(spec, plugins=target.plugins)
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
        name,
        built.sha256,
        _extras(route),
        loop.space.values(route),
        dict(route),
        result.latency_ms[route],
        speedup(result.rounds[DEFAULT], result.rounds[route]) if DEFAULT in result.rounds else None,
        share,
        built.variant.kept_high,
        command,
    )


def _copy_plugins(paths: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    names = tuple(f"plugins/{Path(path).name}" for path in paths)
    if len(set(names)) < len(names):
        raise PlanforgeError("two of backend.plugins have the same file name. Rename one.")
    for path, name in zip(paths, names, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    return names
