"""Building a route again. A compiler picks kernels by timing them, so no two builds are alike."""

import math
from dataclasses import replace

from planforge import progress
from planforge.search.comparison import MIN_GAIN
from planforge.tuning.loop import Loop

_CROWDING = 3.0  # a busy GPU may make a route look this many times slower than it is
_TAKES = 2


def repeat_crowded(loop: Loop) -> None:
    """A route that was built or timed on a busy GPU gets another chance once the GPU is free."""
    timed = {route: trial.latency_ms for route, trial in loop.trials.items() if trial.latency_ms}
    fastest = min((timed[route] for route in loop.finalists()), default=math.inf)
    for route in sorted(timed, key=timed.__getitem__):
        trial = loop.trials[route]
        matters = route == loop.plain or (
            trial.status != "inaccurate" and timed[route] < _CROWDING * fastest
        )
        if trial.crowded and matters:
            if loop.clock.left < loop.clock.expected(builds=True) or loop.runner.is_busy():
                return
            loop.progress.note(f"the GPU is free now, so trial {trial.index + 1} is repeated")
            loop.attempt(route, in_full=True, again=True)


def keep_the_best_build(loop: Loop) -> None:
    """Spends what is left of `tune.budget.seconds` on the leader, with fresh kernel timings."""
    if not loop.compiles or loop.clock.seconds is None or not loop.finalists():
        return
    route, runner = loop.finalists()[0], loop.runner
    for take in range(1, _TAKES + 1):
        # Without a timing cache it takes as long as a first build.
        key, expected = f"{loop.key(route)} take {take}", loop.clock.longest
        if loop.journal.get(key) or loop.clock.left < expected + 2 * loop.clock.expected(False):
            continue
        engines = replace(runner.engines, take=take)
        with progress.step(f"building {route!r} afresh", seconds=expected):
            engines.discard(route)
            rival = replace(runner, engines=engines).measure(route, math.inf)
            held = runner.measure(route, math.inf)
        loop.journal.add(key, rival)
        is_sound = loop.judge(0, route, rival).status == "passed" and not rival.crowded
        gain = (held.latency_ms or 0) / (rival.latency_ms or math.inf)
        if is_sound and not held.crowded and gain > MIN_GAIN:
            loop.progress.note(f"a fresh build of the fastest route is {gain:.2f}x as fast")
            runner.engines.adopt(route, engines)
        engines.discard(route)
