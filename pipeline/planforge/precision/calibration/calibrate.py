"""The calibrate stage: statistics, and a ladder for each precision that the target may use."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from planforge import progress
from planforge.backends.protocol import Dialect
from planforge.data.sets.sample_set import SampleSet
from planforge.errors import ConfigError
from planforge.graph import files, queries
from planforge.graph.metadata import Export
from planforge.io import digests
from planforge.precision import operation_counts, pins
from planforge.precision.apply import Rewriter
from planforge.precision.calibration.observing import observe
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.registry import FLOATS, PRECISIONS
from planforge.precision.search_axes import wanted_precisions
from planforge.precision.sensitivity import group_errors
from planforge.precision.sensitivity.ladder import Ladder, read_ladders, write_ladders
from planforge.precision.sensitivity.simulation import simulator
from planforge.precision.settings import PrecisionSettings

_LEAST_SHARE = 0.02  # of the compute, for a precision to be worth a trial


@dataclass(frozen=True)
class Calibration:
    statistics: Statistics
    ladders: dict[str, Ladder]

    @staticmethod
    def read(folder: Path) -> "Calibration":
        return Calibration(Statistics.read(folder), read_ladders(folder))

    def summary(self, folder: Path) -> dict[str, object]:
        """For the manifest."""
        return {
            "sha256": digests.of_folder(folder),
            "samples": self.statistics.samples,
            "dead_tensors": self.statistics.dead_tensors,
            "ignored_values": self.statistics.ignored,
        }

    def write(self, folder: Path) -> None:
        self.statistics.write(folder)
        write_ladders(folder, self.ladders)


def run_calibration(
    export: Export,
    samples: SampleSet,
    settings: PrecisionSettings,
    dialect: Dialect,
    note: Callable[[str], None],
) -> Calibration:
    traits, data = export.facts().traits, samples.facts()
    wanted = [p for p in wanted_precisions(settings, dialect) if p != "fp32"]
    model = files.load(export.graph)
    files.check_side_files(model, export.graph)  # DVC may have made them links into its cache
    _check_pins(model, settings, dialect)

    def drop(precision: str, why: str, fix: str) -> None:
        if settings.name != "auto":
            raise ConfigError("precision", precision, f"{why}.", fix)
        note(f"{precision} is not searched: {why}")
        wanted.remove(precision)

    own = set(operation_counts.shares(model, {})) if "quantized" in traits else set()
    for precision in [p for p in wanted if p not in FLOATS and p not in own]:
        if "quantized" in traits:
            drop(precision, "the model is quantized already, and keeps its scales", "use auto.")
        elif PRECISIONS[precision].needs_scales and data.random:
            drop(precision, "scales cannot be calibrated on random data", "give real samples.")
        elif PRECISIONS[precision].needs_scales and export.runnable is None:
            drop(precision, "a model with plugin ops cannot be calibrated", "set model.twin.")
    statistics = Statistics(samples=0)
    if export.runnable:
        for_scales = any(PRECISIONS[p].needs_scales and p not in own for p in wanted)
        counted = progress.track(
            samples.samples, "calibrating", data.samples, lambda s: len(s.rows)
        )
        loaded = model if export.runnable == export.graph else None
        statistics = observe(export.runnable, counted, data.layout, for_scales, loaded)
    if names := list(statistics.ignored):
        note(
            f"infinite or NaN values were left out of the ranges of {', '.join(names[:3])}"
            f"{' and more' * (len(names) > 3)}. Masked attention often has them"
        )
    rewriter = Rewriter(statistics, dialect, settings.pin)
    ladders: dict[str, Ladder] = {}
    for precision in list(wanted):
        nodes = rewriter.candidates(model, precision)
        done = sum(statistics.work.get(queries.name_of(node), 0) for node in nodes)
        share = done / (sum(statistics.work.values()) or 1)
        if precision in own:  # the graph as it is, with the rest in FP16 where that pays
            ladders |= {precision: Ladder()} if settings.name != "auto" else {}
        elif "plugins" in traits:  # ONNX Runtime cannot simulate it
            ladders[precision] = Ladder()
        elif not nodes:
            drop(precision, "it applies to no node of this model", "use another precision.")
        elif settings.name != "auto":  # its top rung is all that there is to fall back on
            with simulator(rewriter, export.graph, precision) as simulation:
                knobs = group_errors.best_knobs(simulation, samples, precision, traits)
                ladders[precision] = group_errors.measure(simulation, samples, precision, knobs)
        elif precision not in FLOATS and 0 < share < _LEAST_SHARE:
            drop(precision, f"it applies to {share:.1%} of the compute", "")
        else:
            given = rewriter.block_guess(model, precision)
            knobs, *others = PRECISIONS[precision].recipes(dialect, traits, given)
            ladders[precision] = Ladder(knobs, knobs_guessed=bool(others), groups_unknown=True)
    return Calibration(statistics, ladders)


def _check_pins(model: ir.Model, settings: PrecisionSettings, dialect: Dialect) -> None:
    """A pin may name a node of the export, or a fused one that a manifest has shown."""
    if settings.pin:
        fused = Rewriter(Statistics(0), dialect, {}).prepare(model.clone(), "fp16")
        pins.check(settings.pin, [*model.graph.all_nodes(), *fused.graph.all_nodes()])
