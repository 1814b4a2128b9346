"""The data behind `dvc plots`. dvc.yaml names the files and their columns."""

from collections.abc import Sequence
from pathlib import Path

from planforge.io import records
from planforge.release import findings
from planforge.tuning.trials.results import Trial


def write_plots(folder: Path, trials: Sequence[Trial]) -> None:
    best = [(t.index + 1, ms) for t, ms in zip(trials, findings.best_so_far(trials), strict=True)]
    best_ms = {number: ms for number, ms in best if ms}
    ordered = sorted(trials, key=lambda trial: bool(trial.changes))  # the default route first
    first = next(trial.latency_ms for trial in ordered if trial.latency_ms)
    measure = findings.telling_measure(trials)
    tables = {
        "latency": [{"trial": n, "best_latency_ms": ms} for n, ms in best_ms.items()],
        "speedup": [{"trial": n, "best_speedup": first / ms} for n, ms in best_ms.items()],
        "accuracy": [
            {
                "trial": trial.index + 1,
                "status": trial.status,
                "latency_ms": trial.latency_ms,
                "gate": measure.title,
                "gate_value": measure.values[trial.index],
            }
            for trial in trials
            if measure and trial.latency_ms and trial.index in measure.values
        ],
    }
    for name, rows in tables.items():
        records.write(folder / f"{name}.json", rows)
