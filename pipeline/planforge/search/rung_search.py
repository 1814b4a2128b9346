"""Finding the fastest rung of a precision's accuracy ladder that passes."""

from planforge.routes.route import Route
from planforge.routes.space import Axis
from planforge.search.evidence import Evidence, Step


def settle(evidence: Evidence, route: Route, descend: bool = True) -> Step[Route]:
    """The best that a measured route becomes on another rung, or the route itself.

    Without `descend`, a route that passes stays on its rung.
    """
    for axis in evidence.space.active(route):
        inaccurate = evidence.outcomes[route].status == "inaccurate"
        if axis.ladder and (inaccurate or (descend and evidence.passed(route))):
            route = yield from _bisect(evidence, route, axis)
    return route


def recover(evidence: Evidence, route: Route, switched: str) -> Step[Route]:
    """Settles a route. If no rung passes, tries the graph knobs that depend on `switched`."""
    space = evidence.space
    route = yield from settle(evidence, route)
    for axis in space.active(route):
        if axis.knob.layer != "graph" or switched not in axis.when or axis.ladder:
            continue
        if evidence.passed(route) or not _could_win(evidence, route):
            break
        variants = [space.step(route, {axis.name: value}) for value in axis.choices]
        yield from evidence.measure(variants)
        for variant in sorted(variants, key=lambda r: (evidence.cost(r), evidence.time(r))):
            variant = yield from settle(evidence, variant)
            if evidence.passed(variant):
                return variant
    return route


def _could_win(evidence: Evidence, route: Route) -> bool:
    return evidence.time(route) < evidence.cost(evidence.fastest)


def _bisect(evidence: Evidence, route: Route, axis: Axis) -> Step[Route]:
    rungs = [evidence.space.step(route, {axis.name: value}) for value in axis.values]
    if route not in rungs:
        return route
    failing, passing = -1, len(rungs)
    first = rung = rungs.index(route)
    while failing < rung < passing:
        yield from evidence.measure([rungs[rung]])
        tried = rungs[rung]
        if evidence.passed(tried):
            passing = rung
        elif evidence.outcomes[tried].status == "inaccurate" and not _could_win(evidence, tried):
            break  # the rungs that are left are slower still
        else:
            failing = rung
        if rung != first or passing != first:
            rung = (failing + passing) // 2
        elif evidence.cost(route) <= evidence.cost(evidence.fastest) + evidence.noise:
            rung -= 1  # the guess is seldom far off
        else:
            rung = 0  # the fastest rung shows whether any can win
    return min((route, *(r for r in rungs if r in evidence.outcomes)), key=evidence.cost)
