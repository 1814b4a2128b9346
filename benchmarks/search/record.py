"""Prints a project's space and trials for `--replay`. Run it there after a `tune.search=full`."""

import json

from planforge.project.inspection import project_space
from planforge.project.workspace import Workspace
from planforge.tuning.trials.results import read_trials


def main() -> None:
    space = project_space("main")
    axes = [
        {
            "name": axis.name,
            "layer": axis.knob.layer,
            "default": axis.knob.default,
            "values": axis.values,
            "guess": axis.guess,
            "when": axis.when,
            "ladder": axis.ladder,
        }
        for axis in space.axes.values()
    ]
    trials = [
        {
            "route": dict(space.route(trial.route)),
            "status": "passed" if trial.status == "slow" else trial.status,
            "latency_ms": trial.latency_ms and round(trial.latency_ms, 4),
        }
        for trial in read_trials(Workspace().target("main").trials)
    ]
    lines = [",\n".join(map(json.dumps, entries)) for entries in (axes, trials)]
    print('{{"axes": [\n{}\n], "trials": [\n{}\n]}}'.format(*lines))


if __name__ == "__main__":
    main()
