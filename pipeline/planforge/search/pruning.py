"""Taking the knobs that add nothing out of a route."""

from planforge.routes.route import Route
from planforge.search.evidence import Evidence, Step

_TOLERANCE = 1.5  # standard deviations of one trial
_SINGLY = 4  # halving so few knobs saves no build


def prune(evidence: Evidence, best: Route, needed: set[str]) -> Step[Route]:
    """Puts knobs back to their start, in halves, apart from those known to be `needed`."""
    space = evidence.space
    changed = [a.name for a in space.active(best) if best.get(a.name, a.knob.default) != a.start]
    queue = [[name for name in changed if name not in needed]]
    # Judged against the mean of the accepted routes, so that small losses cannot add up unseen.
    accepted = [evidence.cost(best)]
    while queue:
        names = queue.pop(0)
        route = space.step(best, {name: space.axes[name].start for name in names})
        yield from evidence.measure([route])
        limit = sum(accepted) / len(accepted) + _TOLERANCE * evidence.noise
        if evidence.passed(route) and evidence.cost(route) <= limit:
            best = route
            accepted.append(evidence.cost(route))
        elif len(names) > _SINGLY:
            queue += [names[: len(names) // 2], names[len(names) // 2 :]]
        elif len(names) > 1:
            queue += [[name] for name in names]
    return best
