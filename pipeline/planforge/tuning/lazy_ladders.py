"""The space of a search, whose ladders are measured only when a route needs them."""

import functools
from collections.abc import Callable
from dataclasses import replace

from planforge.accuracy import corner_scores, sample_counts
from planforge.io import digests, records
from planforge.precision.recipe import Recipe
from planforge.precision.registry import FLOATS, PRECISIONS
from planforge.precision.sensitivity import group_errors
from planforge.precision.sensitivity.ladder import Ladder, spoils_a_corner
from planforge.precision.sensitivity.simulation import Simulator, simulator
from planforge.routes.route import Route
from planforge.routes.space import Space
from planforge.search import auto
from planforge.shapes import packing
from planforge.tuning import rung_screening, slow_precisions
from planforge.tuning.context import Context
from planforge.variants.content import VariantContent


class LazyLadders:
    """What it measures goes into the ladders of the context's writer."""

    def __init__(self, context: Context, is_auto: bool) -> None:
        self._context, self._ladders, job = context, context.ladders, context.job
        self._traits = job.export.facts().traits_with(context.writer.fixed_dims)
        self._compiles = job.target.host.info.dialect.compiles
        self._first_rungs: dict[str, int] = {}  # of the precisions that have been screened
        self._left_out: set[str] = set()
        self._likeliest = "fp16"
        self.notes: list[str] = []  # on those of them that the user may want to try
        self._smallest = min(context.corners.values(), key=corner_scores.size_of, default=None)
        for precision in list(self._ladders):
            self._show_the_corner(precision)
        self.widest = self.space = self._resolve()
        self._brief, self._is_auto = self.space.brief and is_auto, is_auto
        # Where knobs are dealt at random, the space must not change on the way.
        self._on_demand = is_auto and not auto.screens(self.space)
        for text in self.space.notes:
            job.progress.note(text)
        if job.target.precision.name == "auto":
            self._leave_out_the_hopeless()

    def _show_the_corner(self, precision: str) -> None:
        """A named precision's ladder comes from the calibrate stage, which knows no profile."""
        known, context = self._ladders[precision], self._context
        if not (self._smallest and known.groups and PRECISIONS[precision].needs_scales):
            return
        writer, recipe = context.writer, Recipe(precision, known.knobs)
        with simulator(writer.rewriter, writer.export.graph, precision) as simulation:
            errors = simulation.isolated().errors(recipe, [self._smallest], context.gate.layout)
            if spoils_a_corner(errors.max(initial=0), known.groups):
                context.job.progress.note(
                    f"{precision} spoils the smallest corner, so its ladder is measured again"
                )
                self._measure(simulation, precision)

    def _leave_out_the_hopeless(self) -> None:
        job = self._context.job
        for precision in self._precisions:
            if why := sample_counts.too_few_samples(precision, job.gate, job.selection.facts()):
                self._leave_out(precision, why)
        self.space = self._resolve()
        if self._brief:
            packs = self.space.first_guess.get(packing.KNOB) == "on"
            outlook = slow_precisions.find(self._context, self._precisions, packs)
            for precision, why in outlook.slow.items():
                may_pay = PRECISIONS[precision].needs_scales
                self._leave_out(precision, f"{why}. `space=thorough` tries it", may_pay)
            self._likeliest = outlook.likeliest
            self.space = self._resolve()

    def _resolve(self) -> Space:
        ladders = {p: ladder for p, ladder in self._ladders.items() if p not in self._left_out}
        target = self._context.job.target
        return target.resolve_space(self._traits, ladders, self._first_rungs, self._likeliest)

    @property
    def _precisions(self) -> list[str]:
        return [p for p in self.space.axes["precision"].values if p in self._ladders]

    def _leave_out(self, precision: str, why: str, may_pay: bool = True) -> None:
        self._left_out.add(precision)
        note = f"{precision} is not built: {why.replace(f'{precision} needs', 'it needs')}"
        self._context.job.progress.note(note)
        if may_pay:
            self.notes.append(note)

    def _unscreened(self, precision: str) -> bool:
        """Where builds are slow, simulation goes first. FP16 nearly always passes, so not there."""
        ladder = self._ladders[precision]
        doubtful = ladder.groups or (ladder.groups_unknown and precision not in FLOATS)
        return bool(self._compiles and doubtful and precision not in self._first_rungs)

    def needed_for(self, route: Route) -> list[str]:
        """The precisions to learn more about before this route is built."""
        own = route.get("precision", "fp32")
        if not self._on_demand and not (self._is_auto and route == self.space.first_guess):
            unknown = (p for p in self._precisions if self._ladders[p].groups_unknown)
            return list(dict.fromkeys([*unknown, *filter(self._unscreened, self._precisions)]))
        if own not in self._precisions:
            return []
        climbs = self._ladders[own].groups_unknown and f"{own}_rung" in route
        return [own] if climbs or self._unscreened(own) else []

    def learn(self, precision: str) -> None:
        """Goes one step further than what is known, or all the way if that cannot wait."""
        writer, before = self._context.writer, self._ladders[precision]
        with simulator(writer.rewriter, writer.export.graph, precision) as simulation:
            is_first_look = self._unscreened(precision)
            if before.knobs_guessed:
                self._remember(precision, functools.partial(self._choose, simulation, precision))
            if not self._on_demand or not before.groups_unknown:
                is_enough, lowest = False, 0
            elif is_first_look:
                is_enough, lowest = self._screen(simulation, precision, 0), 1
            else:  # the first rung was built and failed, but perhaps not with the best knobs
                is_enough, lowest = self._ladders[precision].knobs != before.knobs, 1
            if not is_enough:
                self._climb(simulation, precision, lowest)
        self.space = self._resolve()

    def beyond_doubt(self, route: Route) -> Route | None:
        """The route on the first higher rung that, in simulation, misses no corner at all."""
        context, precision = self._context, route.get("precision", "fp32")
        writer, axis = context.writer, self.space.axes.get(f"{precision}_rung")
        if axis is None or not axis.ladder or len(axis.values) == 1:
            return None
        checks = context.gate, context.batches, context.corners
        with simulator(writer.rewriter, writer.export.graph, precision) as simulation:
            if self._ladders[precision].groups_unknown:
                self._measure(simulation, precision)
                self.space = self._resolve()
            context.job.clock.check()
            lowest = int(route.get(axis.name, 0)) + 1
            rung = rung_screening.first_passing_rung(
                simulation, writer, precision, *checks, lowest, beyond_doubt=True
            )
        return None if rung is None else self.space.change(route, {axis.name: str(rung)})

    def _climb(self, simulation: Simulator, precision: str, lowest: int) -> None:
        if self._ladders[precision].groups_unknown:
            self._measure(simulation, precision)
        if self._compiles and not self._screen(simulation, precision, lowest):
            self._first_rungs[precision] = len(self._ladders[precision].rungs) - 1
            if precision not in ("fp16", self.space.axes["precision"].values[0]):
                self._leave_out(precision, "in simulation no rung passes")

    def _screen(self, simulation: Simulator, precision: str, lowest: int) -> bool:
        context = self._context
        context.job.clock.check()
        checks = context.gate, context.batches, context.corners
        rung = rung_screening.first_passing_rung(
            simulation, context.writer, precision, *checks, lowest
        )
        if rung is not None:
            self._first_rungs[precision] = rung
            context.job.progress.note(
                f"{precision}: rung {rung} is the first to pass in simulation"
            )
        return rung is not None

    def _choose(self, simulation: Simulator, precision: str) -> Ladder:
        job = self._context.job
        has_failed = self._on_demand and not self._compiles  # the guess was built first
        knobs = group_errors.best_knobs(
            simulation, job.calibration, precision, self._traits, job.clock.check, has_failed
        )
        return replace(self._ladders[precision], knobs=knobs, knobs_guessed=False)

    def _measure(self, simulation: Simulator, precision: str) -> None:
        job, knobs = self._context.job, self._ladders[precision].knobs
        given = simulation, job.calibration, precision, knobs, job.clock.check, self._smallest
        self._remember(precision, lambda: group_errors.measure(*given))

    def _remember(self, precision: str, measure: Callable[[], Ladder]) -> None:
        """Kept beside the journal, so that a resumed search need not measure it again."""
        context = self._context
        graph = VariantContent(context.writer)({"precision": precision})
        key = [graph, self._ladders[precision], context.job.calibration.facts().sha256]
        file = context.work / "ladders" / f"{digests.of_value(key)}.json"
        if not file.exists():
            records.write(file, measure())
        self._ladders[precision] = records.read(Ladder, file)
