"""The strategies by name."""

from collections.abc import Sequence

from planforge.errors import ConfigError, choices
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import auto, sweeps
from planforge.search.strategy import Search

_TRTEXEC = {
    "fast": sweeps.fast,
    "full": sweeps.full,
    "mixed": sweeps.mixed,
    "mixed-fast": sweeps.mixed_fast,
}
NAMES = ("auto", "random", *_TRTEXEC)


def start(
    name: str, space: Space, seed: int, trials: int | None, warm_start: Sequence[Route] = ()
) -> Search:
    """Only `auto` reads `trials` and `warm_start`, an earlier search's routes with the best first.

    The caller enforces the budget: a strategy may propose more than `trials` routes.
    """
    if name == "auto":
        return auto.search(space, seed, trials, warm_start)
    if name == "random":
        return sweeps.sample(space, seed)
    if name not in _TRTEXEC:
        raise ConfigError("tune.search", name, "there is no such search.", choices(name, NAMES))
    return _TRTEXEC[name](space)
