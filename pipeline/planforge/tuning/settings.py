from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from planforge.errors import ConfigError
from planforge.tuning.trials.settings import ObjectiveSettings, TimingSettings


@dataclass(frozen=True)
class BudgetSettings:
    trials: int | None = 16
    """The most routes to try. The default route and the space's first are always tried."""
    seconds: float | None = None
    """The most time for the tune stage. It runs over only until one route has passed."""


@dataclass(frozen=True)
class LimitSettings:
    latency_ms: float | None = None
    """The most that the objective may come to."""
    p99_ms: float | None = None
    """For `samples_per_second`, the time within which 99% of the calls must return."""
    engine_mb: float | None = None
    """The most that the engine's files may hold, in units of 2^20 bytes."""
    device_memory_mb: float | None = None
    """The most GPU memory that the loaded engine may take."""


@dataclass(frozen=True)
class TuneSettings:
    search: Literal["auto", "random", "fast", "full", "mixed", "mixed-fast", "replay", "refit"] = (
        "auto"
    )
    """A [search strategy](search.md), or a way to [rebuild](rebuilding.md) `from`."""
    from_: str | None = None
    """A copy of an earlier release, or a file that `planforge save` wrote."""
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    seed: int = 0
    """Seeds the search, and the order in which finalists are timed."""
    warm_start: str | None = None
    """A copy of an earlier release, or of its `trials.jsonl`. Its best routes are tried first."""
    finalists: int = 3
    """How many of the fastest routes are timed again and kept for validation."""
    deadline_seconds: float = 1800
    """The longest that one build, or one run of an engine, may take."""
    executor: Literal["local", "ray"] = "local"
    """`ray` runs the trials on the [Ray cluster](scaling.md) that this machine is part of."""
    timing: TimingSettings = field(default_factory=TimingSettings)
    builds_at_once: int = 1
    """How many [drafts](scaling.md#several-builds-on-one-gpu) TensorRT may build at a time."""

    def check(self) -> None:
        for key, value in {
            "budget.trials": self.budget.trials,
            "budget.seconds": self.budget.seconds,
            "finalists": self.finalists,
            "builds_at_once": self.builds_at_once,
            "deadline_seconds": self.deadline_seconds,
            "timing.seconds": self.timing.seconds,
            "timing.batches": self.timing.batches,
            **{f"limits.{name}": limit for name, limit in vars(self.limits).items()},
            **{f"objective.mix.{i}.weight": e.weight for i, e in enumerate(self.objective.mix)},
        }.items():
            if value is not None and not value > 0:
                raise ConfigError(
                    f"tune.{key}", value, "it is not positive.", "use a number above 0."
                )
        self._check_serving()
        if self.builds_at_once > 1 and self.budget.seconds is None:
            problem = "without a time limit, every draft would be built a second time."
            fix = "set tune.budget.seconds."
            raise ConfigError("tune.builds_at_once", self.builds_at_once, problem, fix)
        if self.rebuilds and not self.from_:
            problem = f"tune.search={self.search} needs it."
            raise ConfigError("tune.from", None, problem, "name a copy of an earlier release.")
        for key, path in (("tune.warm_start", self.warm_start), ("tune.from", self.from_)):
            if path and PurePath(path).parts[:1] in (("build",), ("releases",)):
                problem = "the pipeline rewrites that folder."
                raise ConfigError(key, path, problem, "name a copy elsewhere.")

    def _check_serving(self) -> None:
        limits, objective = self.limits, self.objective
        if limits.p99_ms and not objective.is_serving:
            problem = f"it limits samples_per_second, and the objective is {objective.metric}."
            fix = "set tune.objective.metric to that, or use tune.limits.latency_ms."
            raise ConfigError("tune.limits.p99_ms", limits.p99_ms, problem, fix)
        if limits.latency_ms and objective.is_serving:
            problem, fix = "samples_per_second is no latency.", "use tune.limits.p99_ms."
            raise ConfigError("tune.limits.latency_ms", limits.latency_ms, problem, fix)
        if objective.mix and objective.is_serving:
            problem = "samples_per_second times the samples' own shapes, at each batch size."
            raise ConfigError("tune.objective.mix", "set", problem, "remove it.")

    @property
    def timed_as(self) -> str:
        """What decides a route's timing but not its engine, so that a change keeps the engines."""
        limits, serves = self.limits, self.objective.is_serving
        within = f" within {limits.p99_ms} ms, {limits.device_memory_mb} MB" * serves
        return within + " from the host" * (self.objective.inputs == "host")

    @property
    def rebuilds(self) -> bool:
        return self.search in ("replay", "refit")

    def local_files(self) -> dict[str, str]:
        """Config key -> path."""
        log = self.warm_start
        if log and not log.endswith(".jsonl"):
            log = f"{log}/trials.jsonl"
        named = {"tune.warm_start": log, "tune.from": self.from_ if self.rebuilds else None}
        return {key: path for key, path in named.items() if path}
