"""Optuna's TPE with its default settings, as a strategy."""

import importlib
import math

from planforge.routes.space import Space
from planforge.search.strategy import Search

_REPEATS = 100  # known routes are free, so a sampler that proposes nothing else must be stopped


def tpe(space: Space, seed: int) -> Search:
    """It starts from the baseline and the first guess, as `auto` does. A failure costs infinity."""
    optuna = importlib.import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    axes = space.axes
    study.enqueue_trial({name: axis.start for name, axis in axes.items()})
    if space.first_guess != space.baseline:
        study.enqueue_trial({name: axis.guess for name, axis in axes.items()})
    seen, repeats = set(), 0
    while repeats < _REPEATS:
        trial = study.ask()
        values: dict[str, str] = {}
        for name, axis in axes.items():
            if all(values.get(n, axes[n].knob.default) in on for n, on in axis.when.items()):
                values[name] = trial.suggest_categorical(name, axis.choices)
        route = space.route(values)
        repeats = repeats + 1 if route in seen else 0
        seen.add(route)
        (outcome,) = yield [route]
        study.tell(trial, math.log(outcome.cost))
